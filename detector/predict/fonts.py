"""The fonts that class names are written in."""

from contextlib import suppress
from functools import cache

from matplotlib import font_manager

from detector.notes import say
from detector.text import printable


@cache
def font_file(name: str) -> str | None:
    """A font that can write `name` and a score. If there is none, the user is told once."""
    # Pillow's own font lacks most accents, Greek and Cyrillic; matplotlib ships one that has them.
    usual, text = font_manager.findfont("DejaVu Sans"), f"{printable(name)} 0.5"
    if _can_write(usual, text):
        return usual
    found = next((path for path in sorted(font_manager.findSystemFonts()) if _can_write(path, text)), None)
    if found is None:
        say(f"no installed font can write the class {printable(name)}; install one that can, such as Noto's")
    return found


def font_families(names: list[str]) -> list[str]:
    """Matplotlib's `font.family` for a picture that holds these names."""
    families = ["DejaVu Sans"]
    for path in dict.fromkeys(filter(None, map(font_file, names))):
        font_manager.fontManager.addfont(path)  # its cached list lacks a font that was installed since
        families.append(font_manager.get_font(path).family_name)
    return families


def _can_write(path: str, text: str) -> bool:
    with suppress(OSError, RuntimeError):  # a system may list files that FreeType cannot open
        font = font_manager.get_font(path)
        return font.scalable and all(font.get_char_index(ord(letter)) for letter in text)
    return False
