from tests.service.web.conftest import browser, gpu_flags, page

__all__ = ["browser", "gpu_flags", "page"]
