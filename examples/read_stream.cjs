// Read a Malus stream from Node with a plain SUB socket.
//
//     npm install zeromq@6 cbor-x@1
//     node read_stream.cjs tcp://127.0.0.1:5556      # the PUB address that `malus info` prints

const { decode } = require("cbor-x");
const { Subscriber } = require("zeromq");

const DTYPES = { float32: Float32Array, bool: Uint8Array };

async function main(endpoint) {
  // By default, ZeroMQ would queue 1000 frames for a slow reader.
  const socket = new Subscriber({ receiveHighWaterMark: 2 });
  socket.subscribe();
  socket.connect(endpoint);
  for await (const [kind, encoded, ...buffers] of socket) {
    const header = decode(encoded);
    if (header.version !== 1) throw new Error(`can't read stream format ${header.version}`);
    if (kind.toString() === "end") break;
    if (kind.toString() !== "frame") continue;
    header.arrays.forEach(({ name, dtype, shape }, index) => {
      // The copy aligns the bytes, as a Float32Array needs.
      const values = new DTYPES[dtype](new Uint8Array(buffers[index]).buffer);
      let sum = 0;
      let count = 0;
      for (const value of values) {
        if (Number.isNaN(value)) continue; // NaN marks what wasn't measured.
        sum += value;
        count += 1;
      }
      console.log(`${header.sequence} ${name} ${shape.join("x")} ${sum / count}`);
    });
  }
  socket.close();
}

main(process.argv[2]);
