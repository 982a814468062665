// An HTTP server on the port given: a POST gets its body reversed, and a GET the file it names.
"use strict";
const fs = require("node:fs");
const http = require("node:http");
const path = require("node:path");

function answer(request, response) {
  if (request.method === "GET") {
    fs.createReadStream(path.basename(request.url)).pipe(response);
    return;
  }
  const chunks = [];
  request.on("data", (chunk) => chunks.push(chunk));
  request.on("end", () => response.end(Buffer.concat(chunks).reverse()));
}

http.createServer(answer).listen(Number(process.argv[2]), "127.0.0.1");
