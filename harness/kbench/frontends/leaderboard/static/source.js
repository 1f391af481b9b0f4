// Colours a solution line by line, so that the CUDA in its long strings reads as code too.
// Text only ever enters the page as text nodes.
"use strict";

const KEYWORDS =
  "and as asm auto bool break class const constexpr continue def double elif else except extern " +
  "False float for from if import in inline int lambda namespace None not or raise return self " +
  "static struct template True try typename unsigned using void volatile while with";
const TOKEN = new RegExp(
  [
    String.raw`(?<comment>(?<!\S)# .*|(?<=^\s*|[;{},]\s+)// .*)`,
    String.raw`(?<string>""".*|"[^"]*")`,
    String.raw`(?<keyword>\b(?:${KEYWORDS.replaceAll(" ", "|")}|__[a-z]+__)\b|[#@][a-z][\w.]*)`,
    String.raw`(?<number>\b\d[\w.]*)`,
  ].join("|"),
  "g",
);
const LONGEST_LINE = 300;
const MOST_LINES = 5000;

for (const line of [...document.querySelectorAll(".source code > span")].slice(0, MOST_LINES)) {
  const text = line.textContent;
  if (text.length > LONGEST_LINE) continue;
  const parts = [];
  let end = 0;
  for (const found of text.matchAll(TOKEN)) {
    const token = document.createElement("span");
    token.className = Object.keys(found.groups).find((kind) => found.groups[kind]);
    token.textContent = found[0];
    parts.push(text.slice(end, found.index), token);
    end = found.index + found[0].length;
  }
  line.replaceChildren(...parts, text.slice(end));
}
