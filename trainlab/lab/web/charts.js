// All the panels of a view, with their groups, their filter and their common zoom.

class Charts {
  /** `ask` fetches more detail after a zoom. It is null where nobody could answer. */
  constructor(ask) {
    this.ask = ask;
    this.panels = new Map();
    this.group = "Headline";
    this.span = null; // the steps that a zoom chose
    this.detail = null;
    this.hiddenRuns = new Set();

    const redraw = () => this.redraw();
    this.groups = element("span", { className: "tl-groups" });
    this.filter = element("input", { type: "search", placeholder: "Filter metrics", oninput: () => this.arrange() });
    this.smoothing = element("input", { type: "range", min: 0, max: 1, step: 0.05, value: 0.6, oninput: redraw });
    const scales = ["automatic", "linear", "log"].map((name) => element("option", {}, name));
    this.scale = element("select", { onchange: redraw }, ...scales);
    this.reset = button("Reset zoom", () => this.resetZoom(), { className: "tl-reset", disabled: true });
    const labelled = (text, control) => element("label", {}, text, control);
    const choosing = element("div", { className: "tl-bar" }, this.filter, this.groups);
    const drawing = element(
      "div",
      { className: "tl-bar" },
      labelled("smoothing", this.smoothing),
      labelled("scale", this.scale),
      this.reset,
    );
    this.legend = element("div", { className: "tl-legend tl-runs" });
    this.grid = element("div", { className: "tl-grid" });
    this.key = element("div", { className: "tl-key" });
    const tools = element("div", { className: "tl-bar tl-tools" }, choosing, drawing);
    this.root = element("div", { hidden: true }, tools, this.legend, this.grid, this.key);

    // A panel is drawn only while it is on the screen, and never under a pointer that is dragging.
    this.onScreen = new Set();
    this.visibility = new IntersectionObserver(
      (entries) => {
        for (const { target, isIntersecting } of entries) this.onScreen[isIntersecting ? "add" : "delete"](target);
        this.drawStale();
      },
      { rootMargin: "300px" },
    );
    this.sizes = new ResizeObserver(redraw);
    this.closing = new AbortController();
    this.grid.addEventListener("pointerdown", (event) => (this.isDragging = event.button === 0), true);
    for (const ending of ["pointerup", "pointercancel"]) {
      const letGo = () => setTimeout(() => ((this.isDragging = false), this.drawStale()));
      window.addEventListener(ending, letGo, { capture: true, signal: this.closing.signal });
    }
  }

  update(data) {
    this.data = data;
    this.root.hidden = !data.panels.length;
    for (const { title } of data.panels.filter((panel) => !this.panels.has(panel.title))) {
      const panel = new Panel(title, this);
      this.panels.set(title, panel);
      this.visibility.observe(panel.root);
      this.sizes.observe(panel.plot);
    }
    const lines = data.panels.flatMap((panel) => panel.lines);
    const steps = lines
      .flatMap((line) => [line.steps[0], line.steps.at(-1), ...line.nonfinite])
      .filter(Number.isFinite);
    const last = steps.concat(data.marks.map((mark) => mark.step)).reduce((a, b) => Math.max(a, b), 1);
    this.whole = [-0.02 * last, 1.02 * last];
    this.runs = data.shares_legend ? [...new Map(lines.map((line) => [line.label, line])).values()] : [];
    this.showKey(
      new Set(data.marks.map((mark) => mark.kind)).add(lines.some((line) => line.nonfinite.length) && "skip"),
    );
    this.arrange();
  }

  showKey(kinds) {
    const entries = Object.entries(MARKS).filter(([kind]) => kinds.has(kind));
    const sign = (look) => element("span", { style: `color: ${look.colour}` }, look.sign);
    const hint = element("span", {}, "Drag to zoom. Click a line's name to hide it.");
    this.key.replaceChildren(...entries.map(([, look]) => element("span", {}, sign(look), ` ${look.name}`)), hint);
  }

  /** Show the panels of the chosen group or, while there is a filter, all that match it. */
  arrange() {
    const all = this.data.panels;
    const groups = new Map([
      ["Headline", all.filter((panel) => panel.is_headline)],
      ["All", all],
    ]);
    for (const panel of all) groups.set(`${panel.group} `, [...(groups.get(`${panel.group} `) ?? []), panel]);
    const words = this.filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const names = ({ title, lines }) => (this.runs.length ? [title] : lines.map((line) => `${line.label}/${title}`));
    const matches = (panel) => words.every((word) => names(panel).some((name) => name.toLowerCase().includes(word)));
    this.shown = words.length ? all.filter(matches) : (groups.get(this.group) ?? all);

    const counts = [...groups].map(([name, members]) => [name, members.length]);
    const arrangement = JSON.stringify([counts, this.group, words, this.shown.map((panel) => panel.title)]);
    if (arrangement !== this.arrangement) {
      this.arrangement = arrangement;
      const choose = (name) => () => {
        [this.group, this.filter.value] = [name, ""];
        this.arrange();
      };
      const chip = ([name, count]) =>
        button(`${name.trim()} (${count})`, choose(name), { ariaPressed: name === this.group && !words.length });
      this.groups.replaceChildren(...(groups.get("Headline").length < all.length ? counts.map(chip) : []));
      const roots = this.shown.map((panel) => this.panels.get(panel.title).root);
      this.grid.replaceChildren(...(roots.length ? roots : ["No metric matches the filter."]));
    }
    this.redraw();
    this.fetchDetail();
  }

  zoom(span) {
    [this.span, this.detail, this.reset.disabled] = [span, null, false];
    this.redraw();
    this.fetchDetail();
  }

  resetZoom() {
    for (const panel of this.panels.values()) panel.heights = null;
    this.zoom(null);
    this.reset.disabled = true;
  }

  toggleSize(panel) {
    panel.root.classList.toggle("tl-large");
    this.fetchDetail();
  }

  /** The thinned lines are too coarse for a panel that is zoomed or enlarged. One question is open at a time. */
  async fetchDetail() {
    const isLarge = (title) => this.panels.get(title).root.classList.contains("tl-large");
    const titles = this.shown.map((panel) => panel.title).filter((title) => this.span || isLarge(title));
    if (!titles.length) this.detail = null;
    this.wantsDetail = Boolean(titles.length && this.ask);
    if (!this.wantsDetail || this.isAsking) return;
    const span = this.span;
    [this.isAsking, this.wantsDetail] = [true, false];
    const slow = setTimeout(() => ((this.detail = null), this.redraw()), 2000); // a busy kernel must not freeze the lines
    const detail = await this.ask({ what: "detail", span, titles }).catch(() => null);
    clearTimeout(slow);
    this.isAsking = false;
    if (span === this.span) this.detail = detail;
    this.redraw();
    if (this.wantsDetail) this.fetchDetail();
  }

  redraw() {
    this.stale = new Set(this.shown);
    const key = JSON.stringify([this.runs?.map((line) => line.label), [...this.hiddenRuns]]);
    if (this.runs && key !== this.legendKey) {
      this.legendKey = key;
      this.legend.replaceChildren(...legendOf(this.runs, this.hiddenRuns, () => this.redraw(), false));
    }
    this.drawStale();
  }

  async drawStale() {
    if (this.isDrawing) return;
    this.isDrawing = true;
    try {
      await new Promise(requestAnimationFrame); // which also waits for as long as the tab is hidden
      const isDue = ({ title }) =>
        this.onScreen.has(this.panels.get(title).root) && this.panels.get(title).plot.clientWidth;
      for (let next; !this.isDragging && (next = [...(this.stale ?? [])].find(isDue));) {
        this.stale.delete(next);
        await this.draw(next);
      }
    } finally {
      this.isDrawing = false;
    }
  }

  draw({ title, lines }) {
    const panel = this.panels.get(title);
    if (!this.runs.length) panel.drawLegend(lines);
    return panel.draw(this.detail?.panels.find((one) => one.title === title)?.lines ?? lines, this.data.marks, {
      hidden: this.runs.length ? this.hiddenRuns : panel.hidden,
      smoothing: Number(this.smoothing.value),
      scale: this.scale.value,
      span: this.span,
      range: this.span ?? this.whole,
    });
  }

  close() {
    this.closing.abort();
    this.visibility.disconnect();
    this.sizes.disconnect();
    for (const panel of this.panels.values()) Plotly.purge(panel.plot);
  }
}
