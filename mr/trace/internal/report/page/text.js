// Numbers as text, and text as elements.

const byId = (id) => document.getElementById(id);

// element is the only way in which a trace's text enters the page: append never parses a string.
function element(tagAndClass, ...children) {
  const [tag, className] = tagAndClass.split(".");
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function swatch(colour) {
  const made = element("i.swatch");
  made.style.background = `var(${colour})`;
  return made;
}

// bar draws parts of a whole from the left, each as [part, colour].
function bar(...parts) {
  return element("span.bar", ...parts.map(([part, colour]) => {
    const piece = swatch(colour);
    piece.style.width = `${100 * Math.max(0, part)}%`;
    return piece;
  }));
}

const formatCount = (n) => n.toLocaleString("en-US");
const plural = (n, noun) => `${formatCount(n)} ${noun}${n === 1 ? "" : "s"}`;
const formatPercent = (part) => `${(100 * part).toFixed(Math.abs(part) < 0.1 ? 1 : 0)}%`;
const dotted = (...facts) => facts.filter(Boolean).join(" · ");

const byteUnits = { base: 1024, names: ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"] };
const timeUnits = { base: 1000, names: ["ns", "µs", "ms", "s"] };

function unitOf(n, { base, names }) {
  let power = 0;
  while (power + 1 < names.length && Math.abs(n) >= base ** (power + 1)) power++;
  return [base ** power, names[power]];
}

// These round a tie to the even digit, as Go does, so that the page and the command show the same figures.
const withDecimals = [0, 1, 2].map((decimals) => new Intl.NumberFormat("en-US", {
  minimumFractionDigits: decimals, maximumFractionDigits: decimals, roundingMode: "halfEven", useGrouping: false,
}));

// formatIn writes about three figures or, given a step, as many as tell n from n + step.
function formatIn(units, n, step) {
  const [unit, name] = unitOf(n, units), value = n / unit;
  if (step) return `${Number(value.toFixed(Math.max(2, 1 - Math.floor(Math.log10(step / unit)))))} ${name}`;
  const decimals = Number.isInteger(value) || value >= 100 ? 0 : value >= 10 ? 1 : 2;
  return `${withDecimals[decimals].format(value)} ${name}`;
}

const formatBytes = (bytes, step) => formatIn(byteUnits, bytes, step);
const formatKnownBytes = (bytes) => (bytes === undefined ? "unknown" : formatBytes(bytes));
const formatChange = (bytes) => (bytes < 0 ? "−" : bytes > 0 ? "+" : "±") + formatBytes(Math.abs(bytes));
const formatTime = (ns, step) => formatIn(timeUnits, ns, step);

// formatPlace shortens a path to its last few parts.
const formatPlace = (place = "", parts = 2) => place.split(/[\\/]/).slice(-parts).join("/");

function factList(facts) {
  const known = Object.entries(facts).filter(([, value]) => value);
  return element("dl.facts", ...known.flatMap(([name, value]) => [element("dt", name), element("dd", value)]));
}
