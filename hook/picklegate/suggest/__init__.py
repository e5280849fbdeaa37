"""Suggest fixes: turn findings into the presets, entries, commands and hints that clear them.

`examiner` is the way in. It collects `evidence` while the gate reads, and hands that to the
`fixer`. For each failing file, `admission` decides how the policy could allow each name, and
`file_fixes` puts that and the other ways out in order. Nothing here changes a file.
"""
