// One function of a chain in the manner of a voice assistant's. It takes the directory of all
// functions and its own name there, and serves JSON by HTTP and as lines on TCP or a Unix socket.
//
// A message says which `steps` remain and where each runs. A POST to /time sends one down a chain
// again and again, and answers with the mean time and the last result.
"use strict";
const fs = require("node:fs");
const http = require("node:http");
const net = require("node:net");

const directory = JSON.parse(fs.readFileSync(process.argv[2]));
const own = directory[process.argv[3]];

const STEPS = {
  echo: (data) => data,
  hear: ({ utterance }) => ({ words: utterance.toLowerCase().split(/\W+/) }),
  understand: ({ words }) => ({
    device: words.find((word) => ["light", "door", "plug"].includes(word)),
    isOn: words.includes("on"),
  }),
  plan: ({ device, isOn }) => ({ device, command: isOn ? "start" : "stop" }),
  authorise: (order) => ({ ...order, isAllowed: order.device !== "door" }),
  actuate: ({ device, command, isAllowed }) => ({
    speech: isAllowed ? `The ${device} will ${command}.` : "I cannot do that.",
  }),
};

function eachLine(socket, take) {
  let rest = "";
  socket.setEncoding("utf8").on("data", (text) => {
    const lines = (rest + text).split("\n");
    rest = lines.pop();
    lines.forEach(take);
  });
}

function bodyOf(message) {
  return new Promise((resolve) => {
    let body = "";
    message.setEncoding("utf8");
    message.on("data", (text) => (body += text)).on("end", () => resolve(body));
  });
}

const agent = new http.Agent({ keepAlive: true, noDelay: true });

function byHttp({ host, http: port }) {
  return (body) =>
    new Promise((resolve) => {
      const options = { host, port, agent, method: "POST" };
      http.request(options, (response) => resolve(bodyOf(response))).end(body);
    });
}

function byLines(options) {
  const socket = net.connect(options);
  const waiting = [];
  eachLine(socket, (line) => waiting.shift()(line));
  return (body) =>
    new Promise((resolve) => {
      waiting.push(resolve);
      socket.write(`${body}\n`);
    });
}

const DIAL = {
  http: byHttp,
  tcp: ({ host, tcp: port }) => byLines({ host, port, noDelay: true }),
  ipc: ({ relay: path }) => byLines({ path }),
};
const callers = {};

async function handle({ transport, steps: [[step], ...steps], data }) {
  const result = STEPS[step](data);
  if (steps.length === 0) return result;
  const next = steps[0][1];
  const call = (callers[transport + next] ??= DIAL[transport](directory[next]));
  return JSON.parse(await call(JSON.stringify({ transport, steps, data: result })));
}

async function time({ message, seconds, least }) {
  const began = performance.now();
  let [count, elapsed, result] = [0, 0, null];
  while (elapsed < 1000 * seconds || count < least) {
    result = await handle(message);
    [count, elapsed] = [count + 1, performance.now() - began];
  }
  return { latency_us: (1000 * elapsed) / count, count, result };
}

function serveLines(socket) {
  eachLine(socket, async (line) => {
    socket.write(`${JSON.stringify(await handle(JSON.parse(line)))}\n`);
  });
}

async function serveHttp(request, response) {
  const serve = request.url === "/time" ? time : handle;
  response.sendDate = false;
  response.end(JSON.stringify(await serve(JSON.parse(await bodyOf(request)))));
}

net.createServer(serveLines).listen(own.socket);
net.createServer({ noDelay: true }, serveLines).listen(own.tcp, own.host);
http.createServer({ keepAliveTimeout: 0, noDelay: true }, serveHttp).listen(own.http, own.host);
