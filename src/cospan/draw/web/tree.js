// The boxes of the model as a tree of nodes, made on demand from the sheets that equal layers share.
// A node's address is the number of its cell in each sheet on the way to it, as "3/12/".

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const most = (numbers, start) => numbers.reduce((a, b) => Math.max(a, b), start);
const least = (numbers, start) => numbers.reduce((a, b) => Math.min(a, b), start);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const clamp = (x, low, high) => Math.max(low, Math.min(high, x));
const joined = (around, path) => (path?.startsWith("/") ? path.slice(1) : [around, path].filter(Boolean).join("."));

const opened = new Set(data.opened);
// Which copy each folded stack shows, by address.
const shownCopy = new Map();
const root = { address: "", sheet: data.sheets[0], x: 0, y: 0, inset: 0, origin: 0 };
// A node, with the number of a `wire` in its sheet if it is the wire that is selected.
let selection = null;

function childrenOf(parent) {
  return (parent.children ??= parent.sheet.cells.map((cell, index) => ({
    parent, cell, box: cell.box, address: `${parent.address}${index}/`, sheet: cell.box?.sheet == null ? null : data.sheets[cell.box.sheet],
    // The layout fills these. With one shape for all nodes, it runs several times faster.
    children: null, inner: null, x: NaN, y: NaN, top: NaN, bottom: NaN, length: NaN, full: NaN, entry: NaN, exit: NaN, inset: NaN, origin: NaN,
  })));
}

function nodeAt(address) {
  const steps = address.split("/").slice(0, -1).map(Number);
  return steps.reduce((node, index) => node?.sheet && childrenOf(node)[index], root);
}

// From the top down to the node, without the root.
const lineage = (node) => (node.parent ? [...lineage(node.parent), node] : []);
const isOpen = (node) => node === root || Boolean(node.sheet && opened.has(node.address));
const isShown = (node) => lineage(node).slice(0, -1).every(isOpen);
// A stack whose unit is several boxes. It has no name, and the boxes in it have the copies.
const isRun = (box) => box.repeats > 1 && box.role === "control" && !box.name;

function forgetLayout(node) {
  for (; node; node = node.parent) node.inner = null;
}

function setOpen(node, open) {
  if (open === opened.has(node.address)) return;
  opened[open ? "add" : "delete"](node.address);
  forgetLayout(node);
}

// How many copies of a stack can be told apart.
function copyCount(box) {
  const differs = ({ box }) => box && (box.identity.copies || (isRun(box) && copyCount(box) > 1));
  if (!isRun(box)) return box.identity.copies ? box.repeats : 1;
  return data.sheets[box.sheet]?.cells.some(differs) ? box.repeats : 1;
}

const TOP = { inside: "", prefix: "", keys: "", runs: [] };

// Where one copy of a box lies: its path, and what the paths, parameters and keys in it start with.
function placed(around, box, copy) {
  if (isRun(box)) return { ...around, own: {}, path: "", runs: [copy, ...around.runs] };
  const copies = box.repeats > 1 ? [copy, ...around.runs] : around.runs;
  const own = copies.reduce((identity, index) => identity.copies?.[index] ?? identity, box.identity);
  return {
    own, runs: [], path: own.path ? joined(around.inside, own.path) : "", keys: around.keys + (own.key ?? "?"),
    inside: joined(around.inside, own.inside), prefix: joined(around.prefix, own.prefix),
  };
}

const copyOf = (node) => shownCopy.get(node.address) ?? 0;
const placeOf = (node) => (node.parent ? placed(placeOf(node.parent), node.box, copyOf(node)) : TOP);
// A stack is known by its title, and so is the box that reads a field.
const labelOf = (node) => (node.box.repeats > 1 || node.box.title.startsWith(".") ? "" : placeOf(node).path) || node.box.title;

function placesOf(node, around = placeOf(node.parent)) {
  return Array.from({ length: copyCount(node.box) }, (_, copy) => placed(around, node.box, copy));
}

function titleOf(node) {
  const { name = "" } = placeOf(node).own, { box } = node;
  if (box.repeats === 1) return name;
  return name && name !== box.name ? `${box.title}: ${name}` : box.title;
}

// Whole paths and types. A parameter that a box hands to those inside it is known there by the end of its path.
function paramsOf(node) {
  if (!node.parent) return [];
  const { prefix } = placeOf(node.parent), outer = paramsOf(node.parent).map(([path]) => path);
  return (placeOf(node).own.params ?? []).map(([path, type]) => {
    const whole = joined(prefix, path);
    if (!path.startsWith("/") || outer.includes(whole)) return [whole, type];
    return [outer.find((other) => other.endsWith(`.${whole}`)) ?? whole, type];
  });
}

// The fields of a wire in a node's sheet, each as a name and a tensor. A run keeps only its first unit's wires.
function valuesOn(place, wire) {
  const fields = place.runs.some(Boolean) ? [] : data.wires[place.keys + wire.key] ?? [];
  return fields.map(([name, index]) => [name, data.tensors[index]]);
}

// For each wire of a sheet, the cells that give it and those that take it, with their ports.
function endsOf(sheet) {
  if (!sheet.ends) {
    sheet.ends = sheet.wires.map(() => ({ outputs: [], inputs: [] }));
    sheet.cells.forEach(({ box }, index) => {
      for (const side of ["outputs", "inputs"]) box?.[side].forEach((wire, port) => sheet.ends[wire][side].push([index, port]));
    });
  }
  return sheet.ends;
}

// A wire through every open frame, and the boxes at its ends. What is inside a loop or a branch is another value.
function wholeWire(start, first) {
  const whole = { parts: new Set(), outputs: new Set(), inputs: new Set(), boundary: { inputs: [], outputs: [] } };
  // Only the first copy in a stack reads what enters it, and only the last gives what leaves.
  const passes = (node, side) => (node.box.role !== "control" || isRun(node.box)) &&
    copyOf(node) === (side === "inputs" ? 0 : copyCount(node.box) - 1);
  for (const pending = [[start, first]]; pending.length;) {
    const [node, wire] = pending.pop();
    if (whole.parts.has(`${node.address}${wire}`)) continue;
    whole.parts.add(`${node.address}${wire}`);
    for (const [side, opposite] of [["inputs", "outputs"], ["outputs", "inputs"]]) {
      for (const [index, port] of endsOf(node.sheet)[wire][side]) {
        const child = childrenOf(node)[index];
        if (isOpen(child) && passes(child, side)) pending.push([child, child.sheet[side][port]]);
        else whole[side].add(child);
      }
      node.sheet[side].forEach((other, port) => {
        if (other !== wire) return;
        if (node === root) whole.boundary[side].push(port);
        else if (passes(node, side)) pending.push([node.parent, node.box[side][port]]);
        else whole[opposite].add(node);
      });
    }
  }
  return whole;
}

// The innermost box that has a key, with each stack on the way turned to the copy that holds it.
function turnToKey(key, parent = root) {
  const around = placeOf(parent);
  for (const node of childrenOf(parent).filter(({ box }) => box)) {
    const before = copyOf(node);
    for (const [copy, place] of placesOf(node, around).entries()) {
      if (!key.startsWith(place.keys)) continue;
      shownCopy.set(node.address, copy);
      const found = (node.sheet && turnToKey(key, node)) || (!isRun(node.box) && node);
      if (found) return found;
      shownCopy.set(node.address, before);
    }
  }
  return null;
}
