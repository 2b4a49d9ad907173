// A whole view. Whoever shows it passes on the parts that Python sends, and gives it a way to ask for more.

const SILENCE = 8000; // milliseconds without a status, after which a view no longer claims to be live

/** `send` takes a question and promises the answer as text. It is null where nobody could answer. */
function showView(home, send, whyLost = "") {
  const ask = send && (async (question) => parse(await send(question)));
  const [controls, charts, previews] = [new Controls(ask), new Charts(ask), new Previews(ask)];
  const [header, trouble] = [element("div", { className: "tl-header" }), element("div")];
  const parts = [header, controls.root, trouble, charts.root, previews.root];
  const root = element("div", { className: "tl-view" }, element("style", {}, STYLE), ...parts);
  home.replaceChildren(root);

  let status, timer;
  const view = {
    versions: {},

    update(text) {
      const sent = parse(text);
      for (const [name, part] of Object.entries(sent)) view.versions[name] = part.version;
      if (sent.status) {
        status = sent.status;
        setHtml(header, status.html);
        setHtml(trouble, status.trouble);
        controls.root.hidden = false;
        controls.update(status);
        clearTimeout(timer);
        timer = setTimeout(() => view.lose(), SILENCE);
      }
      if (sent.charts) charts.update(sent.charts);
      if (sent.previews) previews.update(sent.previews);
    },

    lose(why = whyLost) {
      if (!status?.is_live) return;
      const where = `${status.name} was at step ${status.step.toLocaleString("en")} when it was last heard from.`;
      const warning = element("b", { className: "tl-error" }, "This view is no longer live.");
      header.replaceChildren(warning, ` ${where} ${why}`);
      header.shownHtml = null;
      controls.root.hidden = true;
    },

    close() {
      clearTimeout(timer);
      charts.close();
    },
  };
  return view;
}

export { showView };
