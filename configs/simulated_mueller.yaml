# A simulated polarimeter that looks at fibrous tissue: malus run configs/simulated_mueller.yaml
source:
  type: simulated_mueller
  fps: 25

processing:
  binning: 2
  transform:            # axes turn with the picture, as if the specimen had been moved
    flip: left-right
    rotate: 30

outputs: [intensity, depolarization, linear_retardance, slow_axis]
