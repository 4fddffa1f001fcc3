# A simulated colour DoFP camera, like Sony's IMX250MYR: malus run configs/simulated_colour.yaml
source:
  type: simulated_dofp
  colour: RGGB          # the filters over the top left four 2x2 cells; a real camera tells its own
  width: 1224
  height: 1024
  fps: 30
  bits: 12

processing:
  white: [1400, 2000, 1200]     # the red, green and blue intensities that are white in rgb

outputs: [s0, dolp, aop, rgb]   # each is (3, H, W): red, green and blue
