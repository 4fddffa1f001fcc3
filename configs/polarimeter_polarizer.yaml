# Stokes images of a still scene at full resolution: a polarizer before an ordinary camera,
# turned by hand. There is no generator. For a motor, use the mount of polarimeter_dofp_bare.yaml.
source:
  type: polarimeter
  camera: {exposure_us: 5000}
  devices:
    hand:
      type: prompt              # asks at the terminal, and waits for Enter
      channels: {axis: the polarizer}
      settle_ms: 500            # after Enter, for the bench to stop shaking
  analyser:
    states: {axis: [0, 45, 90, 135]}   # counter-clockwise, as the image is displayed
    optics:
      - {type: polarizer, angle: axis}
outputs: [s0, dolp, aop, i0, i45, i90, i135]
