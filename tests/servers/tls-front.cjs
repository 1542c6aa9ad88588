// Puts TLS in front of a loopback server, and offers HTTP/2 as AWS does.
//
//   node tls-front.cjs PEM_FILE PORT BACKEND_PORT
const [pemFile, port, backendPort] = process.argv.slice(2);
const pem = require("node:fs").readFileSync(pemFile);

require("node:tls")
  .createServer({ key: pem, cert: pem, ALPNProtocols: ["h2", "http/1.1"] }, (client) => {
    const backend = require("node:net").connect(Number(backendPort), "127.0.0.1");
    require("node:stream").pipeline(client, backend, client, () => {});
  })
  .listen(Number(port), "127.0.0.1");
