# Skipped until the repository has the variables that docs/schedules.md lists.
name: sweep

on:
  workflow_dispatch:
    inputs:
      spec:
        description: The sweep file
        required: true
      resume:
        description: The s3:// address of a sweep to resume
  schedule:
    - cron: "0 2 * * 1"

permissions: {}

concurrency: sweep

jobs:
  sweep:
    if: vars.SPOTSWEEP_RUN_ROLE != '' && (inputs.spec || vars.SPOTSWEEP_WEEKLY_SPEC)
    runs-on: ubuntu-24.04
    timeout-minutes: 350
    environment: sweep
    permissions:
      contents: read
      id-token: write # To assume the role, in place of stored keys.
    env:
      SPEC: ${{ inputs.spec || vars.SPOTSWEEP_WEEKLY_SPEC }}
      OUT: ${{ inputs.resume || 'runs/ci' }}
      MLFLOW_TRACKING_URI: ${{ secrets.MLFLOW_TRACKING_URI }}
    steps:
      - name: Refuse to start without a remote MLflow
        run: |
          case "$MLFLOW_TRACKING_URI" in
            http://* | https://*) ;;
            *) echo "Set the secret MLFLOW_TRACKING_URI to a server: this runner's disk is thrown away." && exit 1 ;;
          esac
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a26af69be951a213d495a4c3e4e4022e16d87065 # v5.6.0
        with:
          python-version: "3.11"
      - name: Install
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc # Room for torch's CUDA libraries.
          pip install --quiet --no-cache-dir --constraint constraints.txt '.[postgres]'
      - uses: aws-actions/configure-aws-credentials@e3dd6a429d7300a6a4c196c26e071d42e0343502 # v4.0.2
        with:
          role-to-assume: ${{ vars.SPOTSWEEP_RUN_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
          role-duration-seconds: 21600 # Longer than the job, so that the credentials cannot expire during it.
      - name: Run the sweep
        env:
          MLFLOW_TRACKING_USERNAME: ${{ secrets.MLFLOW_TRACKING_USERNAME }}
          MLFLOW_TRACKING_PASSWORD: ${{ secrets.MLFLOW_TRACKING_PASSWORD }}
          SPOTSWEEP_WEBHOOK: ${{ secrets.SPOTSWEEP_WEBHOOK }}
        run: spotsweep run "$SPEC" --on aws --out "$OUT" --promote
      - name: Release the machines
        if: cancelled() || failure()
        run: if [ "$OUT" != runs/ci ] || [ -e runs/ci/remote.json ]; then spotsweep cancel "$OUT"; fi
