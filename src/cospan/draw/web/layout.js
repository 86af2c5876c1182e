// Makes room in the sheets that explorer.py laid out for the boxes that are open.
// Here x runs along the wires and y across them; `turned` gives the coordinates of the screen.

const FAN = 28, TITLE = 30;
const turned = (x, y) => (data.downward ? [y, x] : [x, y]);

function size(node) {
  const { cell, box } = node;
  if (!isOpen(node)) {
    node.top = cell.reach[0];
    node.bottom = cell.reach[1];
    node.length = cell.length[0];
    node.full = cell.length[1];
    node.entry = cell.ends[0];
    node.exit = cell.ends[1];
    return;
  }
  const inner = layoutOf(node), loops = box.loops ? 12 + 8 * box.loops : 0, title = box.titleWidth + 44;
  const ports = inner.inputs.length ? inner.inputs : inner.outputs;
  node.origin = -sum(ports) / (ports.length || 1);
  node.length = inner.length + 20 + 2 * loops;
  node.bottom = node.origin + inner.bottom + 12;
  if (data.downward) {
    // The title is above the boxes, and to the left of the wires that come in.
    node.top = node.origin + Math.min(inner.top - 12 - loops, (inner.inputs[0] ?? inner.bottom) - title);
    node.inset = loops + TITLE - 4;
    node.length += TITLE - 14;
  } else {
    node.top = node.origin + inner.top - TITLE - 2 - loops;
    node.length = Math.max(node.length, title);
    node.inset = (node.length - inner.length) / 2;
  }
  [node.full, node.entry, node.exit] = [node.length + 10, 0, node.length];
}

function setHeights(sheet, nodes) {
  const below = sheet.groups.map(() => []);
  for (const column of sheet.columns) {
    for (let row = 1; row < column.length; row++) {
      const upper = nodes[column[row - 1]], lower = nodes[column[row]];
      const spacing = upper.box || lower.box ? (upper.inner || lower.inner ? 20 : 10) : 4;
      const gap = upper.cell.offset + upper.bottom + spacing - lower.top - lower.cell.offset;
      below[upper.cell.group].push([lower.cell.group, gap]);
    }
  }
  // Groups come top first. The mean of pushing all down and pushing all up keeps forks balanced.
  const lowered = [...sheet.groups], raised = [...sheet.groups];
  below.forEach((others, group) => {
    for (const [other, gap] of others) lowered[other] = Math.max(lowered[other], lowered[group] + gap);
  });
  for (let group = below.length - 1; group >= 0; group--) {
    for (const [other, gap] of below[group]) raised[group] = Math.min(raised[group], raised[other] - gap);
  }
  for (const node of nodes) node.y = (lowered[node.cell.group] + raised[node.cell.group]) / 2 + node.cell.offset;
}

function portHeight(nodes, end, side) {
  const node = nodes[end[0]];
  return node.y + (node.inner ? node.origin + node.inner[side][end[1]] : end[2]);
}

// It is kept until a box in it opens or closes. Only open nodes have one.
function layoutOf(parent) {
  if (parent.inner) return parent.inner;
  const { sheet } = parent, nodes = childrenOf(parent), columns = [];
  nodes.forEach(size);
  setHeights(sheet, nodes);
  if (!sheet.leaving) {
    const from = nodes.map(() => []);
    for (const link of sheet.links) from[link.from[0]].push(link);
    sheet.leaving = sheet.columns.map((column) => column.flatMap((index) => from[index]));
  }
  let x = 0, shift = 0;
  const drop = (link) => portHeight(nodes, link.to, "inputs") + shift - portHeight(nodes, link.from, "outputs");
  const room = (link) => {
    if (Math.abs(drop(link)) < 0.1) return 14;
    return link.curve.startsWith("fan") ? 24 : Math.min(26 + 0.4 * Math.abs(drop(link)), 130);
  };
  sheet.columns.forEach((column, number) => {
    const cells = column.map((index) => nodes[index]), links = sheet.leaving[number];
    const longest = most(cells.map((node) => node.length), 0), full = most(cells.map((node) => node.full), 0);
    for (const node of cells) {
      node.x = x + Math.min((longest - node.length) / 2, full - node.full);
      node.y += shift;
    }
    // A lone wire stays straight, by sliding all that follows it.
    if (links.length === 1) shift -= drop(links[0]);
    const right = x + full + most(links.map(room), 14);
    columns.push({ cells, links, start: x, left: x + full, right });
    x = right;
  });
  const last = columns.at(-1).cells, heights = (cells) => cells.map((node) => node.y);
  for (const node of last) node.x = x;
  return (parent.inner = {
    columns, length: x, inputs: heights(columns[0].cells), outputs: heights(last),
    top: least(nodes.map((node) => node.y + node.top), nodes[0]?.y ?? 0),
    bottom: most(nodes.map((node) => node.y + node.bottom), nodes[0]?.y ?? 0),
  });
}

function linkOutline(parent, link, { left, right }, at) {
  const nodes = parent.children, source = nodes[link.from[0]], target = nodes[link.to[0]];
  const x0 = source.x + source.exit, y0 = portHeight(nodes, link.from, "outputs");
  const x1 = target.x + target.entry, y1 = portHeight(nodes, link.to, "inputs"), middle = (left + right) / 2;
  const start = `M${at(x0, y0)}`, end = `L${at(x1, y1)}`;
  if (Math.abs(y0 - y1) < 0.1) return start + end;
  if (link.curve === "fan-out") {
    return `${start}C${at(x0, y0 + 0.85 * (y1 - y0))} ${at(x0 + FAN / 4, y1)} ${at(x0 + FAN, y1)}${end}`;
  }
  if (link.curve === "fan-in") {
    return `${start}L${at(x1 - FAN, y0)}C${at(x1 - FAN / 4, y0)} ${at(x1, y1 + 0.85 * (y0 - y1))} ${at(x1, y1)}`;
  }
  return `${start}L${at(left, y0)}C${at(middle, y0)} ${at(middle, y1)} ${at(right, y1)}${end}`;
}

function rectangle(x, y, length, breadth) {
  const [left, top] = turned(x, y), [width, height] = turned(length, breadth);
  return { x: left, y: top, width, height };
}

// Where a node that is shown lies in the whole drawing, with the screen's axes.
function boundsOf(node) {
  const whole = layoutOf(root);
  if (node === root) return rectangle(0, whole.top, whole.length, whole.bottom - whole.top);
  const frames = lineage(node.parent);
  const x = sum(frames.map((frame) => frame.x + frame.inset)), y = sum(frames.map((frame) => frame.y + frame.origin));
  return rectangle(x + node.x, y + node.y + node.top, node.length, node.bottom - node.top);
}
