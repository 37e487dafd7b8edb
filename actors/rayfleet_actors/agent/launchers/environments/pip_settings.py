"""Says to uv what the user has said to pip, whose variables, files and options uv does not read."""

import configparser
import posixpath
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from urllib.parse import quote

from rayfleet.specs.requirements import path_of

Settings = dict[str, list[str]]  # by pip's long name of an option, such as `index-url`

_OTHER_NAMES = {"default-timeout": "timeout", "pypi-url": "index-url"}
_TEXTS = ("cert", "client-cert")  # which may have spaces
_AS_VARIABLES = {
    "index-url": ("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    "extra-index-url": ("UV_INDEX", "UV_EXTRA_INDEX_URL"),
    "trusted-host": ("UV_INSECURE_HOST",),
    "client-cert": ("SSL_CLIENT_CERT",),
    "retries": ("UV_HTTP_RETRIES",),
}
_AS_SWITCHES = {
    "no-deps": "--no-deps",
    "no-dependencies": "--no-deps",
    "pre": "--prerelease=allow",
    "require-hashes": "--require-hashes",
    "upgrade": "--upgrade",
    "force-reinstall": "--reinstall",
    "ignore-installed": "--reinstall",
}
_AS_OPTIONS = {
    "constraint": "--constraints",
    "build-constraint": "--build-constraints",
    "requirement": "--requirements",
    "config-settings": "--config-setting",
}
_TRUE = ("1", "true", "yes", "on", "y", "t")


def read_settings(configs: Iterable[str], env: Mapping[str, str], of_lines: Settings) -> Settings:
    """Lay the options of the requirements over pip's variables, and those over its files."""
    texts = _of_files(configs)
    texts |= {name[4:]: value for name, value in env.items() if name.startswith("PIP_") and value}
    settings: Settings = {}
    for spelt, text in texts.items():
        name = spelt.lower().replace("_", "-").removeprefix("--")
        settings[_OTHER_NAMES.get(name, name)] = [text] if name in _TEXTS else text.split()
    for spelt, values in of_lines.items():
        name = _OTHER_NAMES.get(spelt, spelt)
        if name == "index-url":  # as in pip, it replaces all the indexes that were set outside the list
            settings["index-url"] = values[-1:]
            settings["extra-index-url"] = list(of_lines.get("extra-index-url", ()))
        else:
            settings[name] = list(dict.fromkeys([*settings.get(name, ()), *values]))
    return settings


def _of_files(configs: Iterable[str]) -> dict[str, str]:
    parser = configparser.RawConfigParser()
    for text in configs:
        with suppress(configparser.Error):
            parser.read_string(text)
    sections = filter(parser.has_section, ("global", "install"))
    return {name: value for section in sections for name, value in parser.items(section) if value}


def index_variables(settings: Settings, env: Mapping[str, str], of_lines: Settings) -> dict[str, str]:
    """Choose the indexes. A variable of uv's own wins over pip's, but not over a line."""
    variables = {}
    for name in ("index-url", "extra-index-url"):
        own, older = _AS_VARIABLES[name]
        if settings.get(name) and (name in of_lines or not (env.get(own) or env.get(older))):
            variables[own] = " ".join(map(_as_url, settings[name]))
    return variables


def connection_variables(settings: Settings, env: Mapping[str, str]) -> dict[str, str]:
    """Choose certificates, proxies and patience."""
    variables = {"UV_TLS_CA_STORE": "system,bundled"}  # as pip trusts both
    for name in ("trusted-host", "client-cert", "retries"):
        if settings.get(name):
            variables[_AS_VARIABLES[name][0]] = " ".join(settings[name])
    if timeout := re.match(r"[1-9][0-9]*", "".join(settings.get("timeout", ()))):
        variables["UV_HTTP_TIMEOUT"] = timeout[0]
    if settings.get("keyring-provider") == ["subprocess"]:
        variables["UV_KEYRING_PROVIDER"] = "subprocess"
    variables = {name: value for name, value in variables.items() if name not in env}
    bundles = [*settings.get("cert", ()), env.get("REQUESTS_CA_BUNDLE"), env.get("CURL_CA_BUNDLE")]
    if bundle := next(filter(None, bundles), None):
        variables["SSL_CERT_FILE"] = bundle
    for proxy in settings.get("proxy", ()):
        variables |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), proxy)
    return variables


def local_links(settings: Settings, folder: str) -> dict[str, str]:
    """Give the absolute path of each `--find-links` that is no URL."""
    paths = {link: path_of(link) for link in settings.get("find-links", ())}
    return {link: posixpath.join(folder, path) for link, path in paths.items() if path}


def link_variables(settings: Settings, folder: str, absent: list[str]) -> dict[str, str]:
    """Name the links, without the folders that are not there, of which pip only warns."""
    local = local_links(settings, folder)
    links = [local.get(link, link) for link in settings.get("find-links", ())]
    present = [link for link in links if link not in absent]
    return {"UV_FIND_LINKS": ",".join(map(_without_commas, present))} if present else {}


def _without_commas(link: str) -> str:
    if "," not in link:
        return link
    return f"file://{quote(link)}" if link.startswith("/") else link.replace(",", "%2C")


def build_options(settings: Settings) -> list[str]:
    """Give the options that `uv sync` takes too."""
    options = ["--no-index"] if _is_on(settings, "no-index") else []
    # pip stores this one's value in `build_isolation`, so it is 0 that turns the isolation off.
    if "no-build-isolation" in settings and not _is_on(settings, "no-build-isolation"):
        options.append("--no-build-isolation")
    return options


def install_options(settings: Settings) -> list[str]:
    """Give the options of `uv pip install`."""
    options = list(dict.fromkeys(option for name, option in _AS_SWITCHES.items() if _is_on(settings, name)))
    for name, option in _AS_OPTIONS.items():
        options += [f"{option}={value}" for value in settings.get(name, ())]
    for name in ("only-binary", "no-binary"):
        options += [
            f"--{name}={each}" for value in settings.get(name, ()) for each in value.split(",") if each
        ]
    for packages in settings.get("all-releases", ()):
        if packages == ":all:":
            options.append("--prerelease=allow")
    return [*build_options(settings), *dict.fromkeys(options)]


def _is_on(settings: Settings, name: str) -> bool:
    return any(value.lower() in _TRUE for value in settings.get(name, ()))


def _as_url(index: str) -> str:
    return f"file://{index}" if index.startswith("/") else index
