"""From findings to the fixes that clear them. Nothing here changes a file.

    local_fixes `suggest`, which gives each failing file its fixes, and the report its shared ones
    hub_fixes   the same for files on the Hub
    entries     which preset or entry would allow a name, and whether `fix` adds it by itself
    origins     where the repository defines a name
    homes       where a file lives: in git, DVC, a venv, the Hub's cache or a stranger's folder
    fetching    the commands that get missing content
    sentences   the words of fixes and hints

A run in which every file passes imports none of this.
"""
