"""Untrusted text, made inert for each place that it is written to."""

import os
import re
from collections.abc import Iterable

_PLAIN_YAML = r"(?a)[A-Za-z_][\w./-]*"
_YAML_WORDS = ("null", "true", "false", "yes", "no", "on", "off", "y", "n")
_WORD = r"(?:`[^`]*`|\S)+"  # Spaces between backquotes do not end one.
# Letters and digits, with single marks between them: `it's`, `run/model_2.pt`.
_PLAIN_MARKDOWN = r"[^\W_]+([-'./_][^\W_]+)*'?"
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


def markdown_code(text: str) -> str:
    """Wrap text in a Markdown code span, inside which nothing is markup, a link or a mention."""
    if not text:
        return ""
    text = printable(text)
    backquotes = _more_backquotes_than_in(text)
    # A renderer takes one space off each end, which keeps the text's own ends as they are.
    if text != text.strip("` "):
        text = f" {text} "
    return backquotes + text + backquotes


def markdown_prose(text: str) -> str:
    """Turn a message into Markdown in which nothing but its `code` is formatted.

    Our own words and a file's words are mixed in a message. Any word that could be markup goes
    into a code span too:

        call `f(x)` on <b>.pt    ->    call `f(x)` on `<b>.pt`
    """
    words = re.findall(_WORD, printable(text))
    markdown = " ".join(map(_markdown_word, words))
    # An opening `1.` would start a list.
    return re.sub(r"^(\d+)(?=[.)]( |$))", r"\1\\", markdown)


def _markdown_word(word: str) -> str:
    # The sentence's own punctuation stays outside the code span.
    opening = word[: len(word) - len(word.lstrip("("))]
    core = word.removeprefix(opening).rstrip(".,;:)")
    closing = word.removeprefix(opening + core)
    is_quoted = re.fullmatch("`[^`]+`", core)
    if is_quoted:
        return opening + markdown_code(core.strip("`")) + closing
    # GitHub makes a link of `www.` wherever it stands.
    is_plain = re.fullmatch(_PLAIN_MARKDOWN, core) and "www." not in word.lower()
    if is_plain:
        return word
    return opening + markdown_code(core) + closing


def markdown_cell(markdown: str) -> str:
    """Keep Markdown within its table cell. A bar would end the cell even in a code span."""
    return markdown.replace("|", "\\|")


def markdown_block(language: str, lines: Iterable[str]) -> str:
    """Put lines in a fenced code block that none of them can close."""
    body = "\n".join(map(printable, lines))
    fence = _more_backquotes_than_in(body).ljust(3, "`")
    return f"{fence}{language}\n{body}\n{fence}"


def _more_backquotes_than_in(text: str) -> str:
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    return "`" * (longest_run + 1)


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
