# A 4x4 liquid-crystal polarimeter whose bare cells and camera run on one NI-DAQ board's clock.
# Needs NI's DAQmx driver and Malus's extra `nidaq`.
# The voltages are placeholders. `malus calibrate lc` finds good ones, and the settling time.
source:
  type: polarimeter
  camera:
    exposure_us: 8000           # settling plus exposure must fit in the period
    trigger: Line0              # the input that `trigger_line` is wired to
  wavelength_nm: 550
  sequencing: {type: clocked, period_ms: 60}
  sliding: true                 # a new M after every frame, from the latest 16
  devices:
    board:
      type: nidaq
      channels: {lc1: Dev1/ao0, lc2: Dev1/ao1, lc3: Dev1/ao2, lc4: Dev1/ao3}
      load: cell                # a square wave of zero mean; states are its amplitude in volts
      frequency_hz: 2000
      max_volts: 8
      trigger_line: Dev1/port0/line0
      settle_ms: 50             # measure it: cells are slowest from a high voltage to a low one
  generator:
    states:                     # one column is one state
      lc1: [2.3, 2.3, 1.3, 1.3]
      lc2: [2.3, 1.3, 2.3, 1.3]
    optics:                     # as the light meets them; they give A and W until you calibrate
      - {type: polarizer, angle: 0}
      - {type: retarder, angle: 27.4, retardance: [135, 135, 315, 315]}
      - {type: retarder, angle: 72.4, retardance: [135, 315, 135, 315]}
  analyser:
    states:
      lc3: [2.3, 1.3, 2.3, 1.3]
      lc4: [2.3, 2.3, 1.3, 1.3]
    optics:
      - {type: retarder, angle: 72.4, retardance: [135, 315, 135, 315]}
      - {type: retarder, angle: 27.4, retardance: [135, 135, 315, 315]}
      - {type: polarizer, angle: 0}
outputs: [intensity, depolarization, linear_retardance, fast_axis]
