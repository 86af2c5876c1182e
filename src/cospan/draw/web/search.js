// Finds boxes by a word, or by a path or pattern as `Diagram.paths` does. check/paths.py has the same matcher.

const MOST_FOUND = 10000;
const nothingFound = () => ({ query: "", list: [], boxes: new Set(), holders: new Set(), current: -1 });
// `boxes` and `holders` have an address and the path around it, since a stack shows one copy at a time.
let found = nothingFound();
const currentMatch = () => found.list[found.current]?.node;

// A state is the positions in the pattern that a path has reached.
function patternSearch(text, { isLoose, entersLibrary, byParams }) {
  const body = `.${text.replace(/^\//, "").replaceAll(" / ", ".")}`;
  const pattern = (isLoose && !text.startsWith("/") ? `*${body}` : body).replace(/\*+/g, "*");
  const onlyLayers = !byParams && /[./]\*$/.test(`.${text}`);
  const skipping = (positions) => positions.flatMap((at) => (pattern[at] === "*" ? [at, at + 1] : [at]));
  const after = (state, names) => [...new Set(names.flatMap((name) => {
    let positions = state;
    for (const character of name ? `.${name}`.split("") : []) {
      const going = skipping(positions).filter((at) => pattern[at] === "*" || pattern[at] === character);
      positions = [...new Set(going.map((at) => at + (pattern[at] !== "*")))];
    }
    return positions;
  }))].filter((at) => ".*".includes(pattern[at] ?? "")).sort();
  const reaches = (state, names) => skipping(after(state, names.filter(Boolean))).includes(pattern.length);
  return {
    start: [0],
    step(state, box, own) {
      const names = [own.path, ...(isLoose && own.path ? own.aliases?.slice(0, 1) ?? [] : [])];
      if ((!onlyLayers || box.isCall) && reaches(state, names)) return { hits: [own.path] };
      // A parameter or a mark has no box, so it is found at the one that holds it.
      const params = byParams || box.isLibrary || box.sheet == null ? (own.params ?? []).map(([path]) => path) : [];
      const held = onlyLayers ? [] : [...own.marks ?? [], ...params].filter((path) => path[0] !== "/" && reaches(state, [path]));
      if (held.length) return { hits: byParams ? held.slice(0, 1) : held };
      if (box.isLibrary && !entersLibrary) return {};
      const next = after(state, isLoose ? [...names, ...(own.prefix ? [] : [""])] : [own.inside]);
      return next.length ? { next } : {};
    },
  };
}

function wordSearch(text) {
  const word = text.toLowerCase();
  const step = (state, box, own) => {
    // The caption of a stack names its first and last copies.
    const words = [own.name, box.title, own.name === box.name ? box.caption : "", ...own.aliases ?? []];
    const isHit = words.join(" ").toLowerCase().includes(word);
    return { hits: isHit ? [own.path] : own.marks?.filter((mark) => mark === text), next: state };
  };
  return { start: [], step };
}

function matchesOf({ start, step }) {
  const list = [], barren = new Set();
  const visit = (parent, around, state, trail) => {
    const key = `${parent.box?.sheet} ${state} ${around.runs}`, before = list.length;
    if (barren.has(key)) return;
    for (const node of childrenOf(parent)) {
      if (!node.box) continue;
      placesOf(node, around).forEach((place, copy) => {
        if (list.length >= MOST_FOUND) return;
        const { hits = [], next } = isRun(node.box) ? { next: state } : step(state, node.box, place.own);
        const here = [...trail, { node, copy, tag: `${node.address} ${around.inside}` }];
        for (const hit of hits) {
          list.push({ node, trail: here, path: hit ? joined(around.inside, hit) : node.box.title, names: place.own.aliases ?? [] });
        }
        if (next && node.sheet) visit(node, place, next, here);
      });
    }
    if (list.length === before) barren.add(key);
  };
  visit(root, TOP, start, []);
  return list;
}

// The first way that finds anything is taken. The first two are those of `Diagram.paths`.
function search(query) {
  const isPath = query.includes("*") || (/[./]/.test(query) && /[\p{L}\d]/u.test(query));
  const under = `${query.replace(/\.$/, "")}.*`, isLoose = true;
  const asPath = [[query, {}], [query, { isLoose }], [query, { isLoose, entersLibrary: true }], [under, { isLoose }]];
  // In a derivative, a layer may be known only by the parameters that it is given.
  const asParams = [query, under].map((text) => [text, { isLoose, byParams: true }]);
  const asPatterns = (ways) => ways.map((way) => patternSearch(...way));
  found = { ...nothingFound(), query };
  for (const way of query ? [...asPatterns(isPath ? asPath : []), wordSearch(query), ...asPatterns(asParams)] : []) {
    if (!found.list.length) found.list = matchesOf(way);
  }
  if (!isPath) found.list.sort((a, b) => b.names.includes(query) - a.names.includes(query));
  for (const { trail } of found.list) {
    trail.forEach(({ tag }, level) => (level < trail.length - 1 ? found.holders : found.boxes).add(tag));
  }
}

function showFound() {
  const { query, list, current } = found, count = `${list.length}${list.length >= MOST_FOUND ? "+" : ""}`;
  byId("found").textContent = current >= 0 ? `${current + 1} of ${count}: ${list[current].path}` : query && `${count} found`;
  byId("previous").hidden = byId("next").hidden = !list.length;
}
