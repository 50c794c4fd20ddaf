// Building elements and formatting numbers. Every string becomes a text node, never markup.
"use strict";

const $ = (id) => document.getElementById(id);

function el(tag, properties, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = Object.assign(document.createElement(name), properties);
  node.classList.add(...classes.filter(Boolean));
  node.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

// A live page redraws its parts, which must not move the keyboard focus.
function fill(node, ...children) {
  const buttons = () => [...node.querySelectorAll("button")];
  const focused = buttons().includes(document.activeElement) && document.activeElement.textContent;
  node.replaceChildren(...el("div", {}, children).childNodes);
  if (focused) buttons().find((button) => button.textContent === focused)?.focus({ preventScroll: true });
}

// A heading that starts with ">" marks a column of numbers.
function table(headings, rows) {
  const side = (column) => (headings[column].startsWith(">") ? ".right" : "");
  const heads = headings.map((text, column) => el(`th${side(column)}`, { scope: "col" }, text.replace(/^>/, "")));
  const body = rows.map((row) => el("tr", {}, row.map((cell, column) => el(`td${side(column)}`, {}, cell))));
  return el("table", {}, el("thead", {}, el("tr", {}, heads)), el("tbody", {}, body));
}

const heading = (text, note) => el("header", {}, el("h2", {}, text), note ? el("span.soft", {}, note) : null);
const nothing = (text) => el("p.soft", {}, text);
const pill = (status) => el(`span.pill.${status.replace(/\W/g, "")}`, {}, status);
const link = (number) => el("button.link", { type: "button", onclick: () => inspect(number) }, `#${number}`);
const numberOf = (id) => Number(id.split(".").pop());
const count = (value) => value.toLocaleString("en");

function figure(value, digits = 6) {
  if (typeof value !== "number") return String(value ?? "–");
  if (Number.isInteger(value) && Math.abs(value) < 1e15) return count(value);
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e15 ? rounded.toExponential() : String(rounded);
}

const dollars = (value, isEstimate) =>
  value === null ? "unknown" : `${isEstimate ? "about " : ""}$${value.toFixed(value > 0 && value < 1 ? 4 : 2)}`;

function duration(seconds) {
  if (seconds < 1) return `${figure(seconds * 1000, 3)} ms`;
  if (seconds < 120) return `${figure(seconds, 3)} s`;
  return seconds < 7200 ? `${figure(seconds / 60, 3)} min` : `${figure(seconds / 3600, 3)} h`;
}
