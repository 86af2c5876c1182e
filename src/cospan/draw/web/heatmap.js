// A heat map of the last two axes of a tensor, with a slider for each of the others.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function fromHalf(bits) {
  const exponent = (bits >> 10) & 31, fraction = bits & 1023, sign = bits >> 15 ? -1 : 1;
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24);
}

function decoded({ data: text, width, exponent }) {
  const bytes = new DataView(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer);
  const read = (at) => (width === 8 ? bytes.getFloat64(at, true) : fromHalf(bytes.getUint16(at, true)) * 2 ** exponent);
  return Float64Array.from({ length: bytes.byteLength / width }, (_, index) => read(index * width));
}

// The slice last chosen for each shape, so that one head can be followed from layer to layer.
const chosenSlices = new Map();

function heatMap(elements) {
  const { shape, kept, steps } = elements, numbers = decoded(elements), [height, width] = kept.slice(-2);
  const outer = kept.slice(0, -2), kind = String([shape, kept]);
  if (!chosenSlices.has(kind)) chosenSlices.set(kind, outer.map(() => 0));
  const slice = chosenSlices.get(kind), canvas = element("canvas", { width, height, tabIndex: 0, ariaLabel: "Heat map" });
  canvas.style.aspectRatio = clamp(width / height, 1, 12);
  const reading = element("p", { className: "reading", role: "status" }), scale = element("div", { className: "ramp" });
  const text = (number) => {
    if (!Number.isFinite(number)) return String(number);
    if (elements.isWhole) return Number.isSafeInteger(number) ? String(number) : `about ${number.toPrecision(15)}`;
    return String(Number(number.toPrecision(elements.width === 8 ? 6 : 3)));
  };
  let plane, cursor = [0, 0];

  function read(row, column) {
    cursor = [clamp(row, 0, height - 1), clamp(column, 0, width - 1)];
    const index = [...slice, cursor[0] * steps[0], cursor[1] * steps[1]].slice(-shape.length);
    reading.textContent = `[${index.join(", ")}] = ${text(plane[cursor[0] * width + cursor[1]])}`;
  }

  function draw() {
    const start = slice.reduce((offset, index, axis) => offset * outer[axis] + index, 0) * height * width;
    plane = numbers.subarray(start, start + height * width);
    const finite = plane.filter(Number.isFinite);
    let low = least(finite, finite[0] ?? 0), high = most(finite, low), stops = ["#f7fbff", "#6baed6", "#08306b"];
    if (low < 0 && high > 0) [low, high, stops] = [-Math.max(-low, high), Math.max(-low, high), ["#2166ac", "#f7f7f7", "#b35806"]];
    const image = new ImageData(width, height), span = high / 2 - low / 2 || 1;
    const palette = Array.from({ length: 256 }, (_, level) => [...ramp(stops, level / 255), 255]);
    plane.forEach((number, index) => {
      const odd = Number.isNaN(number) ? [255, 0, 60, 255] : [128, 128, 128, 255];
      image.data.set(Number.isFinite(number) ? palette[Math.round((255 * (number / 2 - low / 2)) / span)] : odd, 4 * index);
    });
    canvas.getContext("2d").putImageData(image, 0, 0);
    scale.replaceChildren(text(low), element("i", { style: `background: linear-gradient(90deg, ${stops})` }), text(high));
    read(...cursor);
  }

  canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) =>
    read(Math.floor((offsetY / canvas.clientHeight) * height), Math.floor((offsetX / canvas.clientWidth) * width));
  canvas.onkeydown = (event) => {
    const [dx, dy] = ARROWS[event.key] ?? [];
    if (dx == null) return;
    event.preventDefault();
    read(cursor[0] + dy, cursor[1] + dx);
  };
  const sliders = outer.flatMap((size, axis) => {
    if (size === 1) return [];
    const shown = element("output", {}, slice[axis]), slider = element("input", { type: "range", max: size - 1, value: slice[axis] });
    slider.oninput = () => {
      shown.textContent = slice[axis] = slider.valueAsNumber;
      draw();
    };
    return element("label", {}, `axis ${axis}`, slider, shown);
  });
  const omissions = [
    ...outer.flatMap((size, axis) => (size < shape[axis] ? `the first ${size} of axis ${axis}` : [])),
    ...steps.flatMap((step, axis) => (step > 1 ? `one ${["row", "column"][axis]} in ${step}` : [])),
  ];
  draw();
  const note = omissions.length ? [element("p", {}, `The page holds ${omissions.join(", ")}.`)] : [];
  return element("div", { className: "heatmap" }, ...sliders, canvas, scale, reading, ...note);
}
