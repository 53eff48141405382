"""A figure with sliders, as plain HTML that needs no network and no running kernel."""

import base64
import io
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any

_MOST_FRAMES = 200
_STYLE = """<style>
.sliders img { display: block; max-width: 100%; margin: auto; }
.sliders label { display: flex; gap: 1em; align-items: center; }
.sliders input { flex: 1; min-width: 0; }
.sliders output { min-width: 4em; }
@media screen { .sliders .frame:not(.shown), .sliders .frame p { display: none; } }
@media print { .sliders label, .sliders button, .sliders .frame:not(.still) { display: none; } }
</style>"""
_SHOW = """let at = 0;
for (const input of this.querySelectorAll('input')) {
  const text = JSON.parse(input.dataset.labels)[input.value];
  input.setAttribute('aria-valuetext', input.nextElementSibling.value = text);
  at = at * (+input.max + 1) + +input.value;
}
this.querySelectorAll('.frame').forEach((frame, i) => frame.classList.toggle('shown', i == at));"""
_PLAY = """const input = this.parentNode.querySelector('input'), stop = this.textContent == 'Stop';
this.textContent = stop ? 'Play' : 'Stop';
if (stop) return clearInterval(this.timer);
this.timer = setInterval(() => {
  input.value = input.value == input.max ? 0 : +input.value + 1;
  input.dispatchEvent(new Event('input', {bubbles: true}));
  if (input.value == input.max) this.click();
}, 500);"""


class Sliders:
    """Draws a figure for every combination of some values, and shows it in a notebook.

    Each slider works by mouse or by the arrow keys. A lone slider has a button that plays on
    from the frame shown, and stops. In print, three frames appear as stills.

    Args:
        draw: Takes one value of each slider, in order, and draws a new Matplotlib figure.
        values: The values of each slider, by its label. They may make up to 200 frames.
        caption: What to look at.
        alt: A description, for readers who cannot see the figure.
    """

    def __init__(
        self, draw: Callable[..., Any], values: Mapping[str, Sequence[Any]], caption: str, alt: str
    ) -> None:
        import matplotlib.pyplot as plt

        count = math.prod(map(len, values.values()))
        if not (values and 0 < count <= _MOST_FRAMES):
            raise ValueError(f"values must make 1 to {_MOST_FRAMES} frames, got {count}")
        self.labels = {name: [str(one) for one in axis] for name, axis in values.items()}
        self.caption, self.alt, self.images = caption, alt, []
        for chosen in itertools.product(*values.values()):
            draw(*chosen)
            plt.savefig(file := io.BytesIO(), format="webp", pil_kwargs={"quality": 85})
            plt.close()
            self.images.append(base64.b64encode(file.getvalue()).decode())

    def __repr__(self) -> str:
        return self.caption

    def _repr_html_(self) -> str:
        parts, last = [], len(self.images) - 1
        for at, chosen in enumerate(itertools.product(*self.labels.values())):
            title = escape(", ".join(map(" = ".join, zip(self.labels, chosen, strict=True))))
            kinds = "frame" + " shown" * (at == 0) + " still" * (at in (0, last // 2, last))
            parts.append(
                f'<div class="{kinds}"><p>{title}</p><img alt="{escape(self.alt)} {title}." '
                f'src="data:image/webp;base64,{self.images[at]}"></div>'
            )
        for name, labels in self.labels.items():
            parts.append(
                f'<label>{escape(name)}<input type="range" autocomplete="off" value="0" '
                f'max="{len(labels) - 1}" data-labels="{escape(json.dumps(labels))}">'
                f"<output>{escape(labels[0])}</output></label>"
            )
        if len(self.labels) == 1:
            parts.append(f'<button type="button" onclick="{escape(_PLAY)}">Play</button>')
        return (
            f'{_STYLE}<figure class="sliders" oninput="{escape(_SHOW)}">{"".join(parts)}'
            f"<figcaption>{escape(self.caption)}</figcaption></figure>"
        )
