# A simulated DoFP camera that looks at stressed plastic: malus run configs/simulated_dofp.yaml
source:
  type: simulated_dofp
  width: 1224
  height: 1024
  fps: 60
  bits: 12

processing:
  average: 2            # intensities are averaged, so this publishes 30 frames a second

outputs: [s0, dolp, aop]
