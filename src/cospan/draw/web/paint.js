// Paints the nodes. Of a large drawing it paints what is near the view, and from afar only plain shapes.

const stage = byId("stage"), world = byId("world");
const MOST_PAINTED = 250;
const EVERYWHERE = { x: -1e12, y: -1e12, width: 2e12, height: 2e12 };
// The region that was last painted, and the closed boxes in it if they were painted as plain shapes.
let painted = { region: EVERYWHERE, plain: null };
let shading = null;

function add(parent, tag, attributes = {}) {
  const element = document.createElementNS(stage.namespaceURI, tag);
  for (const name in attributes) element.setAttribute(name, attributes[name]);
  return parent.appendChild(element);
}

// The marks are SVG that the painter wrote, with the user's text already escaped.
function addMarks(parent, marks) {
  parent.innerHTML = marks;
  if (!isDark()) return;
  for (const element of parent.querySelectorAll("*")) {
    for (const name of ["fill", "stroke"]) {
      if (element.hasAttribute(name)) element.setAttribute(name, tone(element.getAttribute(name)));
    }
  }
}

// Calls `visit(parent, columns, x, y)` for each open sheet that meets a region, with the columns that do.
function eachSheet(region, visit, parent = root, x = 0, y = 0) {
  const [start] = turned(region.x, region.y), [length] = turned(region.width, region.height);
  const { columns } = layoutOf(parent);
  const near = columns.filter((column, number) =>
    x + (columns[number + 1]?.left ?? column.right) >= start && x + column.start <= start + length);
  visit(parent, near, x, y);
  for (const { cells } of near) {
    for (const node of cells) {
      if (node.inner && meets(node, x, y, region)) eachSheet(region, visit, node, x + node.x + node.inset, y + node.y + node.origin);
    }
  }
}

function meets(node, x, y, region) {
  const top = data.downward ? region.x : region.y, breadth = data.downward ? region.width : region.height;
  return y + node.y + node.bottom >= top && y + node.y + node.top <= top + breadth;
}

function isCrowded(region) {
  let count = 0;
  eachSheet(region, (_, columns, x, y) => {
    for (const { cells } of columns) {
      for (const node of cells) if (meets(node, x, y, region)) count += node.box ? 1 : 0.25;
      if (count > MOST_PAINTED) return;
    }
  });
  return count > MOST_PAINTED;
}

function pointsFrom(x, y) {
  const rounded = (number) => Math.round(number * 10) / 10;
  return data.downward ? (dx, dy) => `${rounded(y + dy)} ${rounded(x + dx)}` : (dx, dy) => `${rounded(x + dx)} ${rounded(y + dy)}`;
}

function paintWire(layer, node, number, d, { place, lit }) {
  const wire = node.sheet.wires[number], group = add(layer, "g", { class: "wire", fill: "none" });
  group.classList.toggle("has-nan", valuesOn(place, wire).some(([, tensor]) => tensor.nan));
  group.classList.toggle("lit", Boolean(lit?.parts.has(`${node.address}${number}`)));
  add(group, "path", { d, class: "grip", "stroke-linecap": "butt" });
  for (const [stroke, width, dash] of wire.strokes) {
    const cap = wire.strokes.length > 1 ? "butt" : "round";
    add(group, "path", { d, stroke: tone(stroke), "stroke-width": width, "stroke-dasharray": dash || "none", "stroke-linecap": cap });
  }
  group.subject = { node, wire: number };
}

function paintFrame(face, node) {
  const { box } = node, outline = rectangle(0, node.top, node.length, node.bottom - node.top), { x, y } = outline;
  const fill = lineage(node).length % 2 ? "#f7f8fb" : "#ffffff", ink = tone("#49526a");
  add(face, "rect", { ...outline, class: "outline", rx: 14, fill: tone(fill), stroke: tone(box.failure.length ? "#d0222e" : "#c5cbd8") });
  add(face, "rect", { class: "handle closes", x: x + 4, y: y + 3, width: box.titleWidth + 34, height: TITLE - 4, rx: 10 });
  add(face, "path", { d: `M${x + 13} ${y + 14}l4 4l4 -4`, fill: "none", stroke: ink, "stroke-width": 1.5, "pointer-events": "none" });
  const place = { class: "closes", x: x + 28, y: y + 21, "text-anchor": "start", "font-size": 13, fill: ink };
  add(face, "text", place).textContent = titleOf(node);
}

// The wires from a frame's edge to its sheet, and the loops over it.
function paintLeads(layer, node, at, context) {
  const { inner, sheet, inset } = node;
  sheet.inputs.forEach((wire, port) =>
    paintWire(layer, node, wire, `M${at(-inset, inner.inputs[port])}L${at(0, inner.inputs[port])}`, context));
  sheet.outputs.forEach((wire, port) =>
    paintWire(layer, node, wire, `M${at(inner.length, inner.outputs[port])}L${at(node.length - inset, inner.outputs[port])}`, context));
  for (let carry = 0; carry < node.box.loops; carry++) {
    const reach = 12 + 8 * carry, top = inner.top + 2 - reach, end = inner.length + reach;
    add(layer, "path", {
      d: `M${at(end, inner.outputs[carry])}L${at(end, top)}L${at(-reach, top)}L${at(-reach, inner.inputs[carry])}`,
      fill: "none", stroke: tone("#8b93a7"), "stroke-width": 1.3, "stroke-dasharray": "4 4",
    });
  }
}

function paintBox(group, face, node, { place: around, lit }) {
  const { box } = node, open = isOpen(node), places = open ? [placeOf(node)] : placesOf(node, around);
  const isMatch = found.boxes.has(`${node.address} ${around.inside}`);
  const classes = {
    box: true, opens: node.sheet, frame: open, match: isMatch, current: node === currentMatch(),
    "holds-match": !open && !isMatch && found.holders.has(`${node.address} ${around.inside}`),
    "first-nan": !isRun(box) && places.some(({ keys }) => data.nan?.box?.startsWith(keys)),
    selected: node === selection?.node && !lit, source: lit?.outputs.has(node), consumer: lit?.inputs.has(node),
  };
  const name = box.repeats > 1 ? box.name : places[0].own.name ?? "";
  const attributes = {
    class: Object.keys(classes).filter((each) => classes[each]).join(" "), tabindex: 0, role: "button",
    "data-path": node.address, "data-name": name, "aria-label": places[0].path || box.title,
    ...(node.sheet && { "aria-expanded": open }),
  };
  for (const each in attributes) group.setAttribute(each, attributes[each]);
  group.subject = { node };
  if (open) return;
  for (const shape of face.querySelectorAll("rect[stroke], circle[stroke], path[stroke][fill]:not([fill=none])")) {
    shape.classList.add("outline");
    if (shading) shape.setAttribute("fill", shading.fill(node));
  }
}

function paintInFull(layer, region, lit) {
  const boxes = [];
  eachSheet(region, (parent, columns, x, y) => {
    const at = pointsFrom(x, y), context = { place: placeOf(parent), lit }, { wires } = parent.sheet;
    const nodes = columns.flatMap(({ cells }) => cells).filter((node) => meets(node, x, y, region));
    const links = columns.flatMap((column) => column.links.map((link) => [link.wire, linkOutline(parent, link, column, at)]));
    // The sheet of an open box follows its frame, so that Tab goes into a block before it goes past it.
    const holder = parent === root ? layer : boxes.find((group) => group.subject.node === parent);
    const sheet = add(layer, "g");
    if (holder !== layer) holder.after(sheet);
    const moved = (node) => add(sheet, "g", { transform: `translate(${at(node.x, node.y)})` });
    for (const [wire, d] of links) {
      if (wires[wire].region) add(sheet, "path", { d, stroke: tone(wires[wire].region), "stroke-width": 16, fill: "none" });
    }
    for (const node of nodes) if (node.cell.under && !node.inner) addMarks(moved(node), node.cell.under);
    if (parent !== root) paintLeads(sheet, parent, at, context);
    for (const [wire, d] of links) paintWire(sheet, parent, wire, d, context);
    for (const node of nodes.filter(({ cell }) => cell.marks)) {
      const group = moved(node), face = add(group, "g", { class: "look" });
      if (node.inner) paintFrame(face, node);
      else addMarks(face, node.cell.marks);
      if (node.box) paintBox(group, face, node, context);
      else group.setAttribute("pointer-events", "none");
      if (node.inner) boxes.push(group);
    }
  });
}

// One path for each colour. Gives the closed boxes, each with its rectangle.
function paintPlain(layer, region) {
  const shapes = new Map(), boxes = [];
  let wires = "", frames = "";
  eachSheet(region, (parent, columns, x, y) => {
    const at = pointsFrom(x, y), { inside } = placeOf(parent);
    for (const column of columns) {
      for (const link of column.links) wires += linkOutline(parent, link, column, at);
      for (const node of column.cells) {
        if (!node.box) continue;
        const [top, bottom] = node.inner ? [node.top, node.bottom] : [-16, 16];
        const bounds = rectangle(x + node.x, y + node.y + top, node.length, bottom - top);
        const d = `M${bounds.x | 0} ${bounds.y | 0}h${bounds.width | 0}v${bounds.height | 0}h${-bounds.width | 0}z`;
        if (node.inner) {
          frames += d;
          continue;
        }
        const isFound = found.list.length && [found.boxes, found.holders].some((set) => set.has(`${node.address} ${inside}`));
        const fill = isFound ? "#e8590c" : shading?.fill(node) ?? "#8b93a7";
        shapes.set(fill, (shapes.get(fill) ?? "") + d);
        boxes.push([node, bounds]);
      }
    }
  });
  const thin = { fill: "none", "stroke-width": 1, "vector-effect": "non-scaling-stroke" };
  add(layer, "path", { d: frames, stroke: tone("#c5cbd8"), ...thin });
  add(layer, "path", { d: wires, stroke: tone("#2b6cb0"), ...thin });
  for (const [fill, d] of shapes) add(layer, "path", { d, fill });
  return boxes;
}

function paint(inFull = false) {
  const focused = document.activeElement?.subject?.node, layer = document.createDocumentFragment();
  const lit = selection?.wire == null ? null : wholeWire(selection.node, selection.wire);
  const region = isCrowded(EVERYWHERE) ? seen(inFull ? 1 : 2) : EVERYWHERE;
  const isPlain = !inFull && region !== EVERYWHERE && camera.zoom < 0.4 && isCrowded(region);
  painted = { region, zoom: camera.zoom, plain: isPlain ? paintPlain(layer, region) : null };
  if (!isPlain) paintInFull(layer, region, lit);
  world.replaceChildren(layer);
  if (focused) focusOn(focused);
}

let isRefocusing = false;

function focusOn(node) {
  isRefocusing = true;
  (world.querySelector(`[data-path="${node.address}"]`) ?? stage).focus({ preventScroll: true });
  isRefocusing = false;
}

function paintScale() {
  const layer = byId("scale"), ink = { fill: tone("#1b2133"), "font-size": 11 };
  layer.replaceChildren();
  if (!shading) return;
  const { measure: { label, format }, low, high, note } = shading;
  add(layer, "rect", { x: 6, y: 6, width: 230, height: 52, rx: 8, fill: tone("#ffffff"), stroke: tone("#c5cbd8") });
  add(layer, "text", { ...ink, x: 16, y: 22, "text-anchor": "start" }).textContent = label + note;
  for (let step = 0; step < 21; step++) add(layer, "rect", { x: 16 + 10 * step, y: 28, width: 10.5, height: 9, fill: shade(step / 20) });
  add(layer, "text", { ...ink, x: 16, y: 51, "text-anchor": "start" }).textContent = low ? format(low) : "0";
  add(layer, "text", { ...ink, x: 226, y: 51, "text-anchor": "end" }).textContent = high ? format(high) : "0";
}
