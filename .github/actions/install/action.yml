name: Install spotsweep
description: Puts the spotsweep command on the PATH, at the locked versions.
runs:
  using: composite
  steps:
    - uses: actions/setup-python@a26af69be951a213d495a4c3e4e4022e16d87065 # v5.6.0
      with:
        python-version: "3.11"
    - name: Make room for torch's CUDA libraries
      shell: bash
      run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
    - shell: bash
      run: pip install --quiet --no-cache-dir --constraint constraints.txt '.[postgres]'
