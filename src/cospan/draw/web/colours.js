// The dark theme, and the colouring of boxes by a number.

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const look = { theme: data.theme, measure: data.color ?? "" };
const isDark = () => (look.theme ? look.theme === "dark" : prefersDark.matches);
const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
const css = (rgb) => `rgb(${rgb.map(Math.round).join(",")})`;

// A colour of the light theme in the present one: the same hue, at the opposite lightness.
function tone(hex) {
  if (!isDark() || !/^#[0-9a-f]{6}$/i.test(hex)) return hex;
  const rgb = channels(hex), high = Math.max(...rgb), low = Math.min(...rgb), lightness = (high + low) / 510;
  const lift = lightness < 0.62 ? Math.max(0, lightness - 0.2) * 140 : 0, floor = [20, 22, 28];
  return css(rgb.map((c, i) => Math.min(255, floor[i] + 0.9 * (c + 255 - high - low) + lift)));
}

function ramp(stops, t) {
  const at = clamp(t, 0, 1) * (stops.length - 1), index = Math.min(Math.floor(at), stops.length - 2);
  const [from, to] = [stops[index], stops[index + 1]].map(channels);
  return from.map((c, i) => c + (to[i] - c) * (at - index));
}

// Text stays legible on every shade.
const shade = (t) => css(ramp(isDark() ? ["#2a2620", "#7a4310", "#b3261e"] : ["#fffbe6", "#fdc470", "#f4694c"], t));

function amount(count) {
  const units = ["", " k", " M", " G", " T", " P"], power = clamp(Math.floor(Math.log10(count / 0.9995) / 3), 0, 5);
  return Number((count / 1000 ** power).toPrecision(3)) + units[power];
}

function duration(seconds) {
  const [factor, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((seconds * factor).toPrecision(3))} ${unit}`;
}

const figure = (number, digits = 4) => String(Number.isInteger(number) ? number : Number(number.toPrecision(digits)));
const userNumbers = new Map(data.numbers);

// What each copy of a box has of a number that goes by place.
function numbersIn(box, around, read) {
  return placesOf({ box }, around).flatMap((place) => {
    if (!isRun(box)) return read(place) ?? [];
    return (data.sheets[box.sheet]?.cells ?? []).flatMap((cell) => (cell.box ? numbersIn(cell.box, place, read) : []));
  });
}

function gathered(read, combine) {
  return (box, around) => {
    const numbers = numbersIn(box, around, read);
    return numbers.length ? numbers.reduce(combine) : null;
  };
}

const costMeasure = (name, label) => ({ label, format: amount, of: (box) => box.total[name]?.[1] ?? null });
const MEASURES = new Map([
  ["flops", costMeasure("flops", "FLOPs")], ["bytes", costMeasure("bytes", "bytes")],
  ["parameters", costMeasure("parameters", "parameters")],
]);
if (Object.keys(data.seconds).length) {
  const of = gathered(({ keys }) => data.seconds[keys], (a, b) => a + b);
  MEASURES.set("time", { label: "time", format: duration, of });
}
if (userNumbers.size) {
  const of = gathered(({ path }) => userNumbers.get(path), (a, b) => (Math.abs(b) > Math.abs(a) ? b : a));
  MEASURES.set("numbers", { label: "number", format: figure, of, isSigned: true });
}

// The numbers of the closed boxes that are shown. The scale spans those, so that an open block has contrast.
function colouring() {
  const measure = MEASURES.get(look.measure), numbers = new Map();
  if (!measure) return null;
  let isNominal = false;
  const visit = (parent, around) => {
    for (const node of childrenOf(parent)) {
      if (!node.box) continue;
      const number = isOpen(node) ? visit(node, placed(around, node.box, copyOf(node))) : measure.of(node.box, around);
      if (number == null) continue;
      numbers.set(node, number);
      isNominal ||= !/^[\d.]+( \w)?$/.test(node.box.total[look.measure]?.[0] ?? "0");
    }
  };
  visit(root, TOP);
  const all = [...numbers.values()], high = most(all, all[0] ?? 0);
  // Costs differ by orders of magnitude, so their scale is logarithmic.
  const low = Math.max(least(all, high), measure.isSigned ? -Infinity : high / 1e4), scaled = measure.isSigned ? (x) => x / 2 : Math.log;
  const level = (number) => (high > low ? (scaled(Math.max(number, low)) - scaled(low)) / (scaled(high) - scaled(low)) : 1);
  const fill = (node) => (numbers.has(node) ? shade(level(numbers.get(node))) : tone("#ffffff"));
  const note = (measure.isSigned ? "" : ", log scale") + (isNominal ? `, dims at ${data.nominalSize}` : "");
  return { fill, low, high, measure, note };
}
