"""HTML elements that all pages share. String arguments are escaped, unless they are documented as HTML."""

import hashlib
from base64 import b64encode
from html import escape
from pathlib import Path
from string import Template

from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from asctool.reports.canvas import Color, render_figure


def encode_data_url(mime_type: str, content: bytes) -> str:
    """Encode `content` as a base64 `data:` URL."""
    return f"data:{mime_type};base64,{b64encode(content).decode()}"


def render_paragraph(text: str) -> str:
    """Render `text` as a `<p>` element."""
    return f"<p>{escape(text)}</p>"


def render_notice(text: str) -> str:
    """Render `text` as a highlighted paragraph about the page's audio, which is not printed."""
    return hide_in_print(f'<p class="notice">{escape(text)}</p>')


def render_image(figure: Figure, title: str) -> str:
    """Render `figure` as an inline SVG without a background, so that `page.css` can apply the theme to it."""
    svg = render_figure(figure, "svg", is_transparent=True).decode()
    return f'<svg role="img" aria-label="{escape(title)}"{svg.partition("<svg")[2]}'


def render_audio_player(mp3: bytes, is_tab_stop: bool = True) -> str:
    """Render an `<audio>` element that embeds `mp3`."""
    tab_index = "" if is_tab_stop else ' tabindex="-1"'
    return f'<audio controls preload="none"{tab_index} src="{encode_data_url("audio/mpeg", mp3)}"></audio>'


def render_swatch(name: str, color: Color) -> str:
    """Render a legend entry: a square of `color`, followed by `name`."""
    return f'<span><span class="swatch" style="background: {to_hex(color)}"></span>{escape(name)}</span>'


def render_columns(*elements: str) -> str:
    """Render the HTML `elements` side by side where they fit, and otherwise one below the other."""
    return f'<div class="columns">{"".join(f"<div>{element}</div>" for element in elements if element)}</div>'


def render_by_screen_width(wide_body: str, narrow_body: str) -> str:
    """Display the HTML `narrow_body` on a narrow screen, at its full size, and the HTML `wide_body` elsewhere."""
    return f'<div class="wide-only">{wide_body}</div><div class="narrow-only">{narrow_body}</div>'


def hide_in_print(body: str) -> str:
    """Wrap the HTML `body` in an element that is displayed only on screen."""
    return f'<div class="screen-only">{body}</div>'


def render_section(title: str, body: str, anchor: str = "") -> str:
    """Render a heading followed by the HTML `body`. `anchor` is the heading's `id`, and is not escaped."""
    id_attribute = f' id="{anchor}"' if anchor else ""
    return f"<h2{id_attribute}>{escape(title)}</h2>\n{body}"


def render_page(title: str, summary: str, sections: list[str], script_name: str = "") -> str:
    """Render a complete document from the HTML `sections` and the JavaScript file `script_name` in this package.

    Its Content Security Policy blocks all external resources, and all other scripts.
    """
    script = Path(__file__).with_name(script_name).read_text("utf-8") if script_name else ""
    script_digest = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(Path(__file__).with_name("page.html").read_text("utf-8")).substitute(
        title=escape(title),
        style=Path(__file__).with_name("page.css").read_text("utf-8"),
        summary=escape(summary),
        sections="\n".join(sections),
        script=f"<script>{script}</script>" if script else "",
        script_policy=f"; script-src 'sha256-{script_digest}'" if script else "",
    )
