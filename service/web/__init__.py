"""What a person reads: the page at `/`, and a report as HTML or as JUnit XML."""

from jax2tflite.service.web.junit import junit_xml
from jax2tflite.service.web.rendering import report_html

__all__ = ["junit_xml", "report_html"]
