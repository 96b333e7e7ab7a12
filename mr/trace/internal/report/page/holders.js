// The list of who holds the memory at the chosen moment.

const firstRows = 8, moreRows = 50, firstBlocks = 6, moreBlocks = 60;

// nameHolders gives each holder a name, its call site, and a short title that tells it from others with that site.
function nameHolders({ holders, frames }) {
  const siteOf = (holder) => `${holder.frames?.[0]} ${holder.label}`, sharers = new Map();
  for (const holder of holders) sharers.set(siteOf(holder), (sharers.get(siteOf(holder)) ?? 0) + 1);
  for (const holder of holders) {
    const [site, ...callers] = (holder.frames ?? []).map((i) => frames[i]), callee = frames?.[holder.callee];
    const name = holder.sized ? `blocks of ${formatBytes(holder.size)}` :
      [holder.label, site && functionOf(site)].filter(Boolean).join(": ");
    const from = sharers.get(siteOf(holder)) > 1 && callers[0] ? ` ← ${frameName(callers[0])}` : "";
    const title = `${name} ${formatPlace(site?.place, 1)}`.trim() + from;
    Object.assign(holder, { name, site, callers, callee, title });
  }
}

// describeHolder returns two lines: the call site, and how the program came to it.
function describeHolder({ name, site, callers, callee }, badge) {
  const route = dotted(callee && `calls ${frameName(callee)}`,
    callers.length > 0 && `from ${callers.slice(0, 20).map(frameName).join(" ← ")}`);
  return element("span.name",
    element("span", element("b", name), " ", element("span.muted", formatPlace(site?.place)), badge && " ", badge),
    route && element("span.route", route));
}

class HolderList {
  constructor(view) {
    Object.assign(this, { view, workload: view.workload, shown: firstRows });
    byId("holding").hidden = false;
    byId("holding").classList.toggle("no-history", !this.workload.history);
    byId("more").onclick = () => this.showMore();
    view.watch(["moment", "baseline", "found", "order", "colouring", "opened"], () => this.render());
    view.watch(["picked"], () => this.markPicked());
  }

  // rows returns the holders to list. A search also lists those whose matching blocks are not live at the moment.
  rows() {
    const { moment, baseline, found, order } = this.view, { holder } = this.workload.blocks, matching = new Set();
    found?.matches.forEach((match, block) => match && matching.add(holder[block]));
    return holdings(this.workload, moment, baseline, found?.matches)
      .filter((row) => row.blocks > 0 || row.moreBlocks !== 0 || matching.has(row.rank))
      .sort((a, b) => (order === "growth" && b.growth - a.growth) || b.bytes - a.bytes);
  }

  render() {
    const rows = this.rows(), focused = document.activeElement.dataset.key;
    const widest = Math.max(1, ...rows.map((row) => row.bytes));
    const shown = rows.filter((row, i) => i < this.shown || row.rank === this.view.opened);
    const rest = rows.filter((row) => !shown.includes(row));
    this.showTotals(rows);
    byId("holders").replaceChildren(...shown.map((row) => this.item(row, widest)));
    byId("columns").hidden = rows.length === 0;
    byId("more").textContent = `${formatCount(rest.length)} more, with ${formatBytes(sumOf(rest, "bytes"))}`;
    byId("more").hidden = rest.length === 0;
    this.markPicked();
    if (focused) byId("holders").querySelector(`[data-key="${focused}"]`)?.focus();
  }

  showMore() {
    const firstNew = this.shown;
    this.shown += moreRows;
    this.render();
    byId("holders").children[firstNew].firstChild.focus();
  }

  showTotals(rows) {
    const { workload, view: { moment, baseline, found } } = this;
    const blocks = plural(sumOf(rows, "blocks"), found ? "matching block" : "block");
    const total = [element("b", formatBytes(sumOf(rows, "bytes"))), ` live in ${blocks}`];
    byId("totals").replaceChildren(...total, ...(workload.history ? [
      ` at ${workload.moment(moment)}: `, element("b", formatChange(sumOf(rows, "growth"))),
      ` ${baseline > moment ? "against" : "since"} ${workload.moment(baseline)}.`,
    ] : ["."]));
  }

  item(row, widest) {
    const { view } = this, open = row.rank === view.opened, colour = view.colouring.colourOfHolder?.(row.rank);
    const grown = clamp(row.growth, 0, row.bytes);
    const head = element("button.row",
      describeHolder(row.holder, row.steady && element("span.badge", "grew steadily")),
      bar([row.bytes / widest, colour ?? "--other"]),
      element("b.number", formatBytes(row.bytes)),
      element("span.number muted count", formatCount(row.blocks)),
      element(grown > 0 ? "b.number growth" : "span.number growth muted", formatChange(row.growth)));
    head.dataset.key = `holder ${row.rank}`;
    head.ariaExpanded = String(open);
    head.onclick = () => (open ? view.set({ opened: -1 }) : view.openHolder(row.rank));
    return element("li", head, open && this.blockList(row.rank));
  }

  blockList(rank) {
    const { workload, view } = this, { size, start } = workload.blocks, { live, list } = view.blocksOf(rank);
    const blockButton = (block) => {
      const made = button(element("b", formatBytes(size[block])), () => view.set({ picked: block }));
      if (workload.history) made.append(` from ${workload.briefMoment(start[block])}`);
      Object.assign(made.dataset, { key: `block ${block}`, block });
      return made;
    };
    let listed = 0;
    const more = button("", () => extend(moreBlocks)[0].focus());
    const extend = (count) => {
      const added = list.slice(listed, (listed += count)).map(blockButton);
      more.before(...added);
      this.markPicked();
      more.textContent = `${formatCount(list.length - listed)} more`;
      more.hidden = listed >= list.length;
      return added;
    };
    const made = element("div.blocks", !live && element("span.muted", "None is live at this moment. At others:"), more);
    extend(firstBlocks);
    return made;
  }

  markPicked() {
    for (const each of byId("holders").querySelectorAll("[data-block]")) {
      each.ariaPressed = String(Number(each.dataset.block) === this.view.picked);
    }
  }
}

const sumOf = (rows, key) => rows.reduce((sum, row) => sum + row[key], 0);
