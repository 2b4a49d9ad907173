// The previews of one step, and a slider through the steps. At its right end the slider follows the run.

class Previews {
  constructor(ask) {
    this.ask = ask;
    this.steps = [];
    this.slider = element("input", { type: "range", min: 0, max: 0, ariaLabel: "step of the previews" });
    this.slider.oninput = () => this.choose();
    this.label = element("span");
    this.cards = element("div", { className: "tl-previews" });
    this.cards.addEventListener("ended", () => this.showNewest(), true);
    const bar = element("div", { className: "tl-bar" }, this.label, this.slider);
    this.root = element("div", { hidden: true }, bar, this.cards);
  }

  get isFollowing() {
    return this.slider.value === this.slider.max;
  }

  update(newest) {
    const follows = this.isFollowing;
    [this.newest, this.steps] = [newest, newest.steps];
    this.root.hidden = !this.steps.length;
    this.slider.hidden = this.steps.length < 2 || !this.ask;
    this.slider.max = Math.max(0, this.steps.length - 1);
    if (follows) this.slider.value = this.slider.max;
    this.showNewest();
  }

  /** A sound that is playing is heard to its end. */
  showNewest() {
    if (!this.isFollowing) return;
    if ([...this.cards.querySelectorAll("audio")].every((sound) => sound.paused)) this.show(this.newest);
  }

  show({ step, html }) {
    this.label.textContent = `Previews of step ${step?.toLocaleString("en")}`;
    setHtml(this.cards, html);
  }

  /** While the slider is dragged, we ask only for where it is once the last answer has come. */
  async choose() {
    if (this.isAsking) return;
    const place = this.slider.value;
    this.isAsking = true;
    const chosen = await this.ask({ what: "previews", step: this.steps[place] }).catch(() => null);
    this.isAsking = false;
    if (chosen) this.show(chosen);
    if (this.slider.value !== place) this.choose();
  }
}
