# All of M in 8 frames: a DoFP camera behind a retarder that switches between 0 and 90 degrees.
# A microcontroller of your own drives three cells, and triggers the camera on its clock.
# Its commands here are an example: write those of your firmware, which must give the cells AC.
source:
  type: polarimeter
  camera: {exposure_us: 8000, trigger: Line0}
  sensor: dofp                  # four analyser states in each frame, at half the resolution
  wavelength_nm: 550
  sequencing: {type: clocked, period_ms: 60}   # without this line, Malus steps through the states
  devices:
    board:
      type: serial
      port: COM3                # /dev/ttyACM0 on Linux
      baud: 115200
      boot_ms: 2000             # many boards restart when their port is opened
      terminator: "\n"
      reply_end: "\n"
      reply: OK                 # a regular expression; any other answer is a fault
      channels: {lc1: SET 0 $value, lc2: SET 1 $value, lc3: SET 2 $value}
      limits: [0, 4095]         # the converter's counts
      clock:
        store: STATE $index $lc1 $lc2 $lc3
        start: RUN $count $period_us $settle_us $pause_us
      temperature: TEMP?
      on_open: [STOP]
      on_close: [STOP]          # stops the clock and puts every output at 0 V
      settle_ms: 50
  generator:
    states:                     # placeholders; one column is one state
      lc1: [940, 940, 530, 530]
      lc2: [940, 530, 940, 530]
    optics:                     # as the light meets them; they give A and W until you calibrate
      - {type: polarizer, angle: 0}
      - {type: retarder, angle: 27.4, retardance: [135, 135, 315, 315]}
      - {type: retarder, angle: 72.4, retardance: [135, 315, 135, 315]}
  analyser:
    states: {lc3: [4000, 1200]}
    optics:                     # the sensor's own polarizers are not listed
      - {type: retarder, angle: 0, retardance: [0, 90]}
outputs: [intensity, depolarization, linear_retardance, fast_axis]
