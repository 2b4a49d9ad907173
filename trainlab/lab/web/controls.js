// The progress bar and the buttons. What a button does and says is decided in nbs/lab/05_controls.ipynb.

class Controls {
  /** `ask` is null while the kernel cannot hear. */
  constructor(ask) {
    this.ask = ask;
    this.progress = element("progress");
    this.rate = element("input", { type: "text", placeholder: "lr", ariaLabel: "learning rate", size: 9 });
    this.rate.oninput = () => (this.isEdited = true);
    this.rate.onkeydown = (event) => event.key === "Enter" && this.press("rate");
    const labels = { rate: "Set lr", save: "Save", preview: "Preview", stop: "Stop" };
    this.buttons = new Map(Object.entries(labels).map(([name, text]) => [name, button(text, () => this.press(name))]));
    this.bar = element(
      "div",
      { className: "tl-bar", hidden: true },
      this.progress,
      this.rate,
      ...this.buttons.values(),
    );
    this.notice = element("div", { role: "status" });
    this.root = element("div", {}, this.bar, this.notice);
  }

  update(status) {
    this.bar.hidden = !status.is_live;
    Object.assign(this.progress, { hidden: !status.steps, max: status.steps || 1, value: status.step });
    for (const [name, one] of this.buttons) one.hidden = !this.ask || !status.buttons.includes(name);
    this.rate.hidden = this.buttons.get("rate").hidden;
    if (!this.isEdited && document.activeElement !== this.rate) this.rate.value = status.rate;
    if (!this.ask) this.say({ text: "This kernel cannot hear buttons while it trains. Interrupt it to stop the run." });
    else if (!this.isPressed) this.say(status.notice);
  }

  say({ text, is_error }) {
    this.notice.className = is_error ? "tl-error" : "";
    if (this.notice.textContent !== text) this.notice.textContent = text;
  }

  async press(name) {
    this.isPressed = true;
    const slow = setTimeout(() => this.say({ text: "Waiting for the kernel, which is busy…" }), 1500);
    const question = { what: "press", button: name, text: this.rate.value };
    const notice = await this.ask(question).catch((error) => ({ text: error.message, is_error: true }));
    clearTimeout(slow);
    if (name === "rate") this.isEdited = notice.is_error;
    this.say(notice);
    setTimeout(() => (this.isPressed = false), notice.is_error ? 5000 : 1000); // a status from before may be on its way
  }
}
