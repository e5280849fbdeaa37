name: picklegate
description: Check the pickle globals in changed checkpoint files against the repository's policy.
branding:
  icon: shield
  color: green

inputs:
  working-directory:
    description: Where the checkout is, if actions/checkout was given a `path`.
    default: "."
  policy:
    description: The policy file, in the checkout. By default, .picklegate.yaml at its root.
    default: ""
  base-policy:
    description: An organisation's policy file. Nothing overrides its `deny` and `no-pickle`.
    default: ""
  scope:
    description: "`changed` or `all`. With no base to compare with, everything is checked."
    default: changed
  policy-from:
    description: "`head` or `base`. Use `base` where outsiders send pull requests."
    default: head
  fetch-lfs:
    description: Whether to read Git LFS content from the server. Only the pickles are downloaded.
    default: "true"
  sarif-file:
    description: Where to write a SARIF report, if one is wanted.
    default: ""
  fail:
    description: Whether findings fail the step. Errors always do.
    default: "true"
  token:
    description: For fetching the base commit and LFS content. It goes only to the repository's host.
    default: ${{ github.token }}
  python-version:
    description: The Python that runs the checker. The job's own Python is left alone.
    default: "3.13"

outputs:
  result:
    description: "`pass`, `fail` or `error`."
    # The check sets none if it is killed, or if Python or picklegate cannot be installed.
    value: ${{ steps.check.outputs.result || 'error' }}
  findings:
    description: The number of findings.
    value: ${{ steps.check.outputs.findings }}
  sarif-file:
    description: The path of the SARIF report, if one was written.
    value: ${{ steps.check.outputs.sarif-file }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    # `-I` and leaving the checkout keep its files from shadowing Python's own modules.
    # In a container or on a self-hosted runner, that Python finds its library only if told where.
    - name: Install picklegate
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        [ -z "$PYTHON" ] || export LD_LIBRARY_PATH="${PYTHON%/*/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        cd "$RUNNER_TEMP"
        "${PYTHON:-python3}" -I -m venv --clear picklegate-venv
        python=picklegate-venv/bin/python
        [ -e "$python" ] || python=picklegate-venv/Scripts/python.exe
        env -u PYTHONPATH "$python" -I -m pip install --quiet --disable-pip-version-check "$GITHUB_ACTION_PATH"

    - id: check
      name: Check the checkpoints
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        PICKLEGATE_WORKING_DIRECTORY: ${{ inputs.working-directory }}
        PICKLEGATE_POLICY: ${{ inputs.policy }}
        PICKLEGATE_BASE_POLICY: ${{ inputs.base-policy }}
        PICKLEGATE_SCOPE: ${{ inputs.scope }}
        PICKLEGATE_POLICY_FROM: ${{ inputs.policy-from }}
        PICKLEGATE_FETCH_LFS: ${{ inputs.fetch-lfs }}
        PICKLEGATE_SARIF_FILE: ${{ inputs.sarif-file }}
        PICKLEGATE_FAIL: ${{ inputs.fail }}
        PICKLEGATE_TOKEN: ${{ inputs.token }}
        # Windows would look for git.exe in the checkout first.
        NoDefaultCurrentDirectoryInExePath: "1"
      run: |
        [ -z "$PYTHON" ] || export LD_LIBRARY_PATH="${PYTHON%/*/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        python="$RUNNER_TEMP/picklegate-venv/bin/python"
        [ -e "$python" ] || python="$RUNNER_TEMP/picklegate-venv/Scripts/python.exe"
        "$python" -I -X utf8 -m picklegate action
