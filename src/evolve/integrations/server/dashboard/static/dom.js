// Building elements and formatting numbers. Every string becomes a text node, never markup.
"use strict";

const $ = (id) => document.getElementById(id);

// `tag` is like "section#stages.card". Properties are those of the DOM, such as `ariaLabel` and `onclick`.
function el(tag, properties, ...children) {
  const [start, ...classes] = tag.split(".");
  const [name, id] = start.split("#");
  const node = Object.assign(document.createElement(name), id && { id }, properties);
  if (classes.includes("scroll")) node.tabIndex = 0; // So that the keyboard can scroll it.
  node.classList.add(...classes.filter(Boolean));
  node.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

// A live page redraws its parts, which must not move the keyboard focus.
function fill(node, ...children) {
  const controls = () => [...node.querySelectorAll("a, button")];
  const nameOf = (control) => `${control.textContent} ${control.hash}`;
  const focused = controls().includes(document.activeElement) && nameOf(document.activeElement);
  node.replaceChildren(...el("div", {}, children).childNodes);
  if (focused) controls().find((control) => nameOf(control) === focused)?.focus({ preventScroll: true });
}

// Wraps `draw` so that it is skipped while its arguments and the theme stay the same.
function whenChanged(draw) {
  let last;
  return (...data) => {
    const now = JSON.stringify([document.documentElement.dataset.theme, data]);
    if (now === last) return;
    last = now;
    draw(...data);
  };
}

// The server's sentences mark commands and settings with backticks.
function withCodeSpans(text) {
  return text ? text.split(/`([^`\n]+)`/).map((part, place) => (place % 2 ? el("code", {}, part) : part)) : [];
}

// Lets a long name wrap between its words, so that it does not push a table's figures off a narrow screen.
function withBreaks(name) {
  return name.split(/(?<=[^_][_./])(?=\p{L})/u).map((part, place) => [place > 0 && el("wbr"), part]);
}

const problems = new Map();

// Shows a sentence at the foot of the window, until the same `cause` is given without one or the view changes.
function setProblem(cause, sentence) {
  if (problems.get(cause) === (sentence || undefined)) return;
  if (sentence) problems.set(cause, sentence);
  else problems.delete(cause);
  $("problem").hidden = !problems.size;
  fill($("problem"), [...new Set(problems.values())].map((text) => el("p", {}, withCodeSpans(text))));
}

// A heading that starts with ">" marks a column of numbers.
function table(headings, rows) {
  const side = (column) => (headings[column].startsWith(">") ? ".right" : "");
  const heads = headings.map((text, column) => el(`th${side(column)}`, { scope: "col" }, text.replace(/^>/, "")));
  const body = rows.map((row) => el("tr", {}, row.map((cell, column) => el(`td${side(column)}`, {}, cell))));
  return el("table", {}, el("thead", {}, el("tr", {}, heads)), el("tbody", {}, body));
}

const heading = (text, note) => el("header", {}, el("h2", {}, text), note ? el("span.soft", {}, note) : null);
const nothing = (text) => el("p.soft", {}, withCodeSpans(text));
const pill = (status) => el(`span.pill.${status.replace(/\W/g, "")}`, {}, status);
const link = (number) => linkTo({ program: number, against: null }, `#${number}`, "a.link");
const inspect = (number, against = null) => go({ program: number, against });
const notice = (title, ...more) => el("section#blank.card.blank", {}, el("h1", {}, title), more);
const numberOf = (id) => Number(id.split(".").pop());
const count = (value) => value.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const ownValue = (record, name) => (Object.hasOwn(record, name) ? record[name] : undefined);

// `digits` counts significant digits, but none before the decimal point is rounded away.
function figure(value, digits = 6) {
  if (typeof value !== "number") return String(value ?? "–");
  if (value === 0) return "0"; // Also for -0.
  const size = Math.abs(value), wholeDigits = Math.floor(Math.log10(size)) + 1;
  if (!(size >= 1e-4 && size < 1e15)) return Number(value.toPrecision(digits)).toExponential();
  const halves = size % 1 === 0.5 ? 1 : 0; // The terminal rounds a half to even, and this would round it up.
  return value.toLocaleString("en", { maximumSignificantDigits: Math.max(digits, wholeDigits + halves) });
}

// Returns a `figure` with enough digits to tell `values` apart, unless they differ only by rounding.
function figuresFor(values, fewestDigits = 6) {
  const numbers = values.filter(Number.isFinite);
  const countDistinct = (digits) => new Set(numbers.map((value) => value.toPrecision(digits))).size;
  const wanted = countDistinct(12);
  let digits = fewestDigits;
  while (countDistinct(digits) < wanted) digits++;
  return (value) => figure(value, digits);
}

const dollars = (value, isEstimate) =>
  value === null ? "unknown" : `${isEstimate ? "about " : ""}$${value.toFixed(value > 0 && value < 1 ? 4 : 2)}`;

function duration(seconds) {
  if (seconds < 1) return `${figure(seconds * 1000, 3)} ms`;
  if (seconds < 120) return `${figure(seconds, 3)} s`;
  return seconds < 7200 ? `${figure(seconds / 60, 3)} min` : `${figure(seconds / 3600, 3)} h`;
}
