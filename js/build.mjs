// Bundles js/ into gradviz/static/. With --check it writes nothing, and fails if the committed bundle is stale.
import { readFile, writeFile } from "node:fs/promises";
import { relative } from "node:path";
import { build } from "esbuild";

const notice = "/* Generated from js/ by `npm run build`. Do not edit. */";
const libraries = "/* Includes Preact (MIT, (c) Jason Miller) and d3-zoom with its parts (ISC, (c) Mike Bostock). */";
const shared = {
  bundle: true,
  minify: true,
  write: false,
  target: "es2022",
  outdir: "gradviz/static",
  banner: { js: `${notice}\n${libraries}`, css: notice },
};
const results = await Promise.all([
  build({ ...shared, format: "esm", entryPoints: ["js/widget.tsx", "js/widget.css", "js/picture.css"] }),
  build({ ...shared, format: "iife", entryPoints: ["js/page.tsx"] }),
]);

for (const file of results.flatMap((result) => result.outputFiles)) {
  if (!process.argv.includes("--check")) {
    await writeFile(file.path, file.contents);
  } else if ((await readFile(file.path, "utf8").catch(() => "")) !== file.text) {
    console.error(`${relative(".", file.path)} is stale: run npm run build, and commit the result.`);
    process.exitCode = 1;
  }
}
