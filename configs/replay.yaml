# Replays raw DoFP frames as if a camera sent them: malus run configs/replay.yaml
source:
  type: files
  path: ../examples/mosaic.png   # files, folders or patterns, starting from this file's folder
  fps: 10               # leave it out for as fast as possible
  loop: true

processing:
  method: ratio         # or difference, bilinear, bicubic, superpixel
  layout: [[90, 45], [135, 0]]

outputs: [s0, dolp, aop]

stream:
  endpoint: tcp://127.0.0.1:5555
  wait_for_subscribers: 0   # 1 holds the first frame back until somebody listens
