# Skipped until the repository has the variables that docs/schedules.md lists.
name: deploy

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions: {}

concurrency: deploy

jobs:
  deploy:
    if: vars.SPOTSWEEP_DEPLOY_ROLE != ''
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    environment: deploy
    permissions:
      contents: read
      id-token: write # To assume the role, in place of stored keys.
    env:
      STACK: ${{ vars.SPOTSWEEP_STACK || 'spotsweep' }}
      SPECS: ${{ vars.SPOTSWEEP_SPECS }}
      WORK_POOL: ${{ vars.SPOTSWEEP_WORK_POOL }}
      TARGET: aws
    steps:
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
          role-to-assume: ${{ vars.SPOTSWEEP_DEPLOY_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
      - name: Update the stack
        run: spotsweep deploy --on "$TARGET" --stack "$STACK"
      - name: Push the image
        run: for spec in $SPECS; do spotsweep push "$spec" --on "$TARGET"; done
      - name: Register the schedules
        if: vars.SPOTSWEEP_WORK_POOL != ''
        env:
          PREFECT_API_URL: ${{ secrets.PREFECT_API_URL }}
          PREFECT_API_KEY: ${{ secrets.PREFECT_API_KEY }}
        run: for spec in $SPECS; do spotsweep schedule "$spec" --on "$TARGET" --work-pool "$WORK_POOL"; done
