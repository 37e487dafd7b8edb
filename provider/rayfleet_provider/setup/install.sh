#!/bin/bash
# Installs the wheel beside this script, and Ray, into ~/.rayfleet-env. That environment is layered on the
# machine's own Python: it sees the packages there, such as PyTorch, and changes none of them.
# With the argument `head`, it adds what only a head needs.
set -eu
cd "$(dirname "$0")"
env=$HOME/.rayfleet-env
python=$env/venv/bin/python
PATH=${PATH//"$env/bin:"/}
mkdir -p "$env/bin"
exec 9>"$env/lock" # machines may share a home
flock 9

base=
for name in python python3 python3.11 python3.12 python3.13; do
  if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    base=$("$name" -c 'import sys; print(sys.executable)')
    break
  fi
done

stamp=$({ echo "$base" && cat ./*; } | sha256sum)
stamps=("$env/stamp")
if [ "${1:-}" = head ] && [ -s head.txt ]; then
  stamps+=("$env/venv/head-stamp")
fi
if [ "$stamp" = "$(cat "${stamps[-1]}" 2>/dev/null)" ] && "$python" -c '' 2>/dev/null; then
  exit 0
fi

uv() {
  if ! type -P uv >/dev/null; then
    [ -x "$env/uv/bin/uv" ] || python3 -m pip install --quiet --target "$env/uv" uv || {
      echo "rayfleet needs Python 3.11 or later with pip, or uv. Install either in setup_commands." >&2
      exit 1
    }
    PATH=$PATH:$env/uv/bin
  fi
  command uv "$@"
}

if [ "$base" != "$(cat "$env/base" 2>/dev/null || echo none)" ] || ! "$python" -c '' 2>/dev/null; then
  rm -rf "$env/venv"
  if [ -n "$base" ]; then
    "$base" -m venv --without-pip "$env/venv"
    "$base" -c '
import site
folders = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
print(f"import site; list(map(site.addsitedir, {folders!r}))")
' >"$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/machine.pth"
  else
    uv venv --quiet --python 3.11 "$env/venv"
  fi
  echo "$base" >"$env/base"
fi

if "$python" -m pip --version >/dev/null 2>&1 || "$python" -m ensurepip >/dev/null 2>&1; then
  install() { "$python" -m pip install --quiet --disable-pip-version-check --no-warn-script-location "$@"; }
else
  install() { uv pip install --quiet --compile-bytecode --python "$python" "$@"; }
fi
# Forced, since the code changes more often than its version number.
install --force-reinstall --no-deps -r wheel.txt
install -r requirements.txt
rm -f "$env/venv/head-stamp"
if [ ${#stamps[@]} -gt 1 ]; then
  install -r head.txt
fi

printf '#!/bin/sh\nexec %q "$@"\n' "$python" >"$env/bin/python"
printf '#!/bin/sh\nexec %q "$@"\n' "$env/venv/bin/rayfleet" >"$env/bin/rayfleet"
cp ray.sh "$env/bin/ray"
chmod 755 "$env"/bin/*
echo "$stamp" | tee "${stamps[@]}" >/dev/null
