"""Untrusted text, made inert for each place that it is written to."""

import os
import re
from collections.abc import Iterable

_PLAIN_YAML = r"(?a)[A-Za-z_][\w./-]*"
_YAML_WORDS = ("null", "true", "false", "yes", "no", "on", "off", "y", "n")
_PLAIN_POWERSHELL = r"(?a)(--?[a-z][a-z0-9-]*|[A-Za-z_./][\w./:\\-]*)"


def _escape_character(character: str) -> str:
    code = ord(character)
    if character.isprintable():
        return character
    if code < 0x100:
        return f"\\x{code:02x}"
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def printable(text: str) -> str:
    """One line for a terminal or a CI log. GitHub takes `##[` anywhere for a command."""
    if not text.isprintable():
        text = "".join(map(_escape_character, text))
    return re.sub(r"^(\s*):(?=:)", r"\1\\x3a", text.replace("##[", "##\\x5b"))


def yaml_scalar(text: str) -> str:
    if re.fullmatch(_PLAIN_YAML, text) and text.lower() not in _YAML_WORDS:
        return text
    # In double quotes, the escapes that a narrow console falls back on are valid YAML too.
    return '"' + printable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def markdown(text: str) -> str:
    """Text for a table cell or a paragraph. Character references carry no formatting."""
    markup = r"[^\w ,/.-]|(?<![^\W_])_|_(?![^\W_])|(?<=[wW]{3})\."
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", printable(text))


def workflow_data(text: str) -> str:
    return printable(text).replace("%", "%25")


def workflow_property(text: str) -> str:
    return workflow_data(text).replace(":", "%3A").replace(",", "%2C")


def shell_line(words: Iterable[str], windows: bool = os.name == "nt") -> str:
    """A line for a POSIX shell, or for PowerShell on Windows."""
    line = " ".join(map(_powershell_word if windows else _posix_word, words))
    return f"& {line}" if windows and line.startswith(("'", '"')) else line


def _posix_word(word: str) -> str:
    import shlex

    if word.isprintable():
        return shlex.quote(word).replace("##[", "##''[")
    octal = "".join(
        chr(byte) if re.match(rb"[\w./]", bytes([byte])) else f"\\{byte:03o}"
        for byte in word.encode("utf-8", "surrogateescape")
    )
    return f"\"$(printf '{octal}')\""


def _powershell_word(word: str) -> str:
    if re.fullmatch(_PLAIN_POWERSHELL, word):
        return word
    if word.isprintable() and "##[" not in word:
        # PowerShell closes a string on a typographic quote too.
        return "'" + re.sub("(['\u2018-\u201b])", r"\1\1", word) + "'"
    return '"' + re.sub(r"[^\w./-]", lambda match: _powershell_character(match[0]), word) + '"'


def _powershell_character(character: str) -> str:
    code = ord(character)
    if code > 0xFFFF:  # more than a [char] holds
        return f"$([char]::ConvertFromUtf32({code}))"
    return f"$([char]{code})"
