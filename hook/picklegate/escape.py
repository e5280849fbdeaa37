"""Keep untrusted text from being anything but text, in each place that it is written to.

Paths, globals and reasons come from the files and the change under review.
"""

import os
import re
from collections.abc import Iterable

# Each "plain" pattern matches what needs no quoting.
_PLAIN_YAML = r"(?a)[A-Za-z_][\w./-]*"
_YAML_KEYWORDS = ("null", "true", "false", "yes", "no", "on", "off", "y", "n")
# Letters and digits, with single marks between them: `it's`, `run/model_2.pt`.
_PLAIN_MARKDOWN = r"[^\W_]+([-'./_][^\W_]+)*'?"
_PLAIN_SHELL = r"(?a)-[a-z0-9-]*|-[A-Z]|[\w./][\w./:@+-]*"  # an option, a name or a path
# What bash, PowerShell or cmd.exe acts on even between double quotes. PowerShell takes
# typographic quotes for plain ones.
_ACTIVE_IN_QUOTES = r'[$`"!%\\\u201c-\u201e]'

_WORD = r"(?:`[^`]*`|\S)+"  # Spaces between backquotes do not end one.
# GitHub's runner obeys a line of the log that holds this anywhere, or that starts with `::`.
_RUNNER_COMMAND = "##["


def printable(text: str) -> str:
    """Make text into one line that neither a terminal nor GitHub's runner takes for a command."""
    if not text.isprintable():
        text = "".join(map(_printable_character, text))
    text = text.replace(_RUNNER_COMMAND, "##\\x5b")
    if text.lstrip().startswith("::"):
        text = text.replace(":", "\\x3a", 1)
    return text


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    if character.isascii():
        return f"\\x{ord(character):02x}"
    return character.encode("ascii", "backslashreplace").decode()


def yaml_scalar(text: str) -> str:
    """Spell text so that YAML reads it back as the same string."""
    if re.fullmatch(_PLAIN_YAML, text) and text.lower() not in _YAML_KEYWORDS:
        return text
    # In double quotes, the escapes that a narrow console falls back on are valid YAML too.
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{printable(escaped)}"'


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
    """Escape the message of a GitHub workflow command."""
    return printable(text).replace("%", "%25")


def workflow_property(text: str) -> str:
    """Escape a workflow command's `file` or `title`."""
    return workflow_data(text).replace(":", "%3A").replace(",", "%2C")


def option_words(option: str, value: str) -> list[str]:
    """An option and its value, as words of a command line."""
    if value.startswith("-"):
        return [f"{option}={value}"]  # On its own, the value would be taken for an option.
    return [option, value]


def shell_line(words: Iterable[str], *, windows: bool = os.name == "nt") -> str:
    """Join words into a line that a POSIX shell, PowerShell and cmd.exe all read alike.

    A word that they share no spelling for is spelled for PowerShell on Windows, and for a POSIX
    shell elsewhere.
    """
    line = " ".join(_shell_word(word, windows) for word in words)
    # PowerShell only prints a line that starts with a quote, so a program's drive stays outside.
    return re.sub(r'^"([A-Za-z]:/)', r'\1"', line)


def _shell_word(word: str, windows: bool) -> str:
    if re.fullmatch(_PLAIN_SHELL, word):
        return word
    is_inert = printable(word) == word and not re.search(_ACTIVE_IN_QUOTES, word)
    if is_inert:
        return f'"{word}"'
    if windows:
        # In double quotes, so that the word stays text in cmd.exe too.
        return '"' + re.sub(r"[^\w./ -]", _powershell_character, word) + '"'
    if word.isprintable():
        import shlex

        # Closing and reopening the quotes changes nothing for the shell.
        return shlex.quote(word).replace(_RUNNER_COMMAND, "##''[")
    # POSIX quotes have no escapes, but printf has: a tab becomes "$(printf '\011')".
    spelled = "".join(map(_printf_byte, word.encode("utf-8", "surrogateescape")))
    return f"\"$(printf '{spelled}')\""


def _printf_byte(byte: int) -> str:
    if re.match(rb"[\w./]", bytes([byte])):
        return chr(byte)
    return f"\\{byte:03o}"


def _powershell_character(match: re.Match[str]) -> str:
    code = ord(match[0])
    if code > 0xFFFF:  # more than a [char] holds
        return f"$([char]::ConvertFromUtf32({code}))"
    return f"$([char]{code})"
