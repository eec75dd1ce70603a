"""Any process: tells an installed library's files from the user's own."""


def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file
