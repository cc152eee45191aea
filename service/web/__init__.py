"""What a person reads: the page at `/`, and a report as HTML or as JUnit XML."""

from service.web.junit import junit_xml
from service.web.rendering import report_html

__all__ = ["junit_xml", "report_html"]
