"""Turns the bytes of a user's file into text."""


def decode(content: bytes, errors: str = "replace") -> str:
    """Decode UTF-8, or the UTF-16 that PowerShell's `>` writes."""
    return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors)
