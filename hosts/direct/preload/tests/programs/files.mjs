// Node's thread pool, streams, watcher and children.
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import { pipeline } from "node:stream/promises";

fs.mkdirSync("a/b", { recursive: true });
const numbers = [...Array(500).keys()];
await Promise.all(numbers.map((n) => fs.promises.writeFile(`a/b/${n}`, "x".repeat(n))));
const texts = await Promise.all(numbers.map((n) => fs.promises.readFile(`a/b/${n}`)));
console.log(texts.every((text, n) => text.length === n), fs.readdirSync("a/b").length);
await pipeline(fs.createReadStream("a/b/499"), fs.createWriteStream("streamed"));
fs.cpSync("a", "copied", { recursive: true });
execFileSync("wc", ["-c", "streamed"], { stdio: ["ignore", fs.openSync("count", "w")] });
console.log(fs.readFileSync("count", "utf8"));
const watcher = fs.watch("a");
fs.writeFileSync("a/new", "");
console.log(await once(watcher, "change"));
watcher.close();
fs.rmSync("copied", { recursive: true });
console.log(fs.readdirSync("."));
