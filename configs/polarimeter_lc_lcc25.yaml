# A 4x4 liquid-crystal polarimeter: four variable retarders, each on a Thorlabs LCC25.
# The voltages are placeholders. `malus calibrate lc` finds good ones, and the settling time.
source:
  type: polarimeter
  camera: {exposure_us: 5000}
  wavelength_nm: 550
  devices:
    controller1:
      type: serial
      port: COM3                # /dev/ttyUSB0 on Linux
      baud: 115200
      channels: {lc1: volt1=$value}
      limits: [0, 25]           # volts; nothing outside them is ever sent
      reply_end: ">"            # it echoes a command, then prompts; any other text is a fault
      on_open: &start [extern=0, mode=1, enable=1]   # a steady Voltage 1, as the LCC25's own AC
      on_close: [enable=0]
      settle_ms: 150            # measure it: cells are slowest from a high voltage to a low one
    controller2: {type: serial, port: COM4, baud: 115200, channels: {lc2: volt1=$value},
                  limits: [0, 25], reply_end: ">", on_open: *start, on_close: [enable=0],
                  settle_ms: 150}
    controller3: {type: serial, port: COM5, baud: 115200, channels: {lc3: volt1=$value},
                  limits: [0, 25], reply_end: ">", on_open: *start, on_close: [enable=0],
                  settle_ms: 150}
    controller4: {type: serial, port: COM6, baud: 115200, channels: {lc4: volt1=$value},
                  limits: [0, 25], reply_end: ">", on_open: *start, on_close: [enable=0],
                  settle_ms: 150}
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
