"""Jinja templates that escape everything they are given."""

import base64
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from counterprobe.report import phrases


def render(package: str, template: str, **values: Any) -> Markup:
    """Fill the template that lies in `package`'s own folder."""
    return Markup(_environment(package).get_template(template).render(**values))


@cache
def _environment(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": phrases.number,
        "p_value": phrases.p_value,
        "data_uri": _data_uri,
    }
    environment.globals |= {"interval": phrases.interval, "counted": phrases.counted}
    return environment


def _data_uri(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
