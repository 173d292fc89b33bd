# Checks and times omnirt on real cards. Each runner needs Docker and the label of its device, cuda or npu.
# It never runs on a pull request, which would let anyone run code on those machines.
name: Devices

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        include:
          - device: cuda
            access: --gpus all
          - device: npu
            access: >-
              --device /dev/davinci0 --device /dev/davinci_manager --device /dev/devmm_svm --device /dev/hisi_hdc
              -v /usr/local/Ascend/driver:/usr/local/Ascend/driver:ro -v /usr/local/dcmi:/usr/local/dcmi:ro
              -v /etc/ascend_install.info:/etc/ascend_install.info:ro
    name: ${{ matrix.device }}
    runs-on: [self-hosted, linux, "${{ matrix.device }}"]
    concurrency: devices-${{ matrix.device }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    env:
      DEVICE: ${{ matrix.device }}
    steps:
      - uses: actions/checkout@v4
      - name: Build the image
        run: >-
          docker build -f "docker/$DEVICE.Dockerfile" --build-arg PIP_EXTRA_INDEX_URL="${{ vars.TORCH_CPU_INDEX }}"
          -t "omnirt-$DEVICE" .
      - name: omnirt check
        run: >-
          docker run --rm --shm-size 1g ${{ matrix.access }} "omnirt-$DEVICE"
          omnirt check --device "$DEVICE" --json | tee check.json
      - name: Kernel benchmarks
        if: ${{ !cancelled() }}
        run: >-
          docker run --rm --workdir /opt/omnirt ${{ matrix.access }} "omnirt-$DEVICE"
          python -m benchmarks.ops --device "$DEVICE" | tee kernels.md "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.device }}
          path: |
            check.json
            kernels.md
