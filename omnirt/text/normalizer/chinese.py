"""The Chinese normalizer: wetext, after rules for what wetext misreads or leaves alone."""

import re

import wetext
from unicode_rbnf import RbnfEngine

from omnirt.text.normalizer.rules import ADDRESS, ROMAN, Match, Normalizer, any_of, parse_table, roman_value

_DIGITS = "零一二三四五六七八九"
_NUMBER = r"(?<![\d.])\d{1,15}(?:\.\d{1,9})?(?!\d)"
_TO = r"\ ?[-–—~～]\ ?"
_CURRENCIES = parse_table("""
    ¥ CNY RMB: 元, $ US$ USD: 美元, € EUR: 欧元, £ GBP: 英镑, HK$ HKD: 港元
    NT$: 新台币, JPY: 日元, ₩ KRW: 韩元, ₽: 卢布, ₹: 卢比
""")
_UNITS = parse_table("""
    W: 瓦, kW: 千瓦, kWh: 千瓦时, V: 伏, mAh: 毫安时, Hz: 赫兹, kHz: 千赫, MHz: 兆赫, GHz: 吉赫, dB: 分贝, °F: 华氏度
""")
_ADDRESS_SIGNS = parse_table(".: 点, /: 斜杠, @: 艾特, -: 杠, :: 冒号, ?: 问号, =: 等于, &: 和, #: 井号, +: 加") | {
    "_": "下划线"
}
# wetext's time grows with the text, so it gets only the numbers and what stands near them.
_NEAR = r"[\u4e00-\u9fffA-Za-z\ .:/%°²³~+×÷=<>-]"
_AROUND_NUMBERS = rf"{_NEAR}{{0,5}}(?:[0-9]++{_NEAR}{{0,6}}){{1,12}}"


class ChineseNormalizer(Normalizer):
    def __init__(self, language: str) -> None:
        super().__init__(language)
        self._engine, self._wetext = RbnfEngine.for_language("zh"), wetext.Normalizer(lang="zh")
        self.add(ADDRESS, _address)
        self.add(r"(?<=\d)：(?=\d)", ":")
        self.add(r"(?<![\d,])\d{1,3}(?:,\d{3})+(?!\d)", lambda m: m[0].replace(",", ""))
        self.add(rf"(?<=第)\ ?({ROMAN})\ ?(?![A-Za-z])", lambda m: self._cardinal(roman_value(m[1])))
        self.add(r"(?<![A-Za-z])(?:[IVX]{2,5}|[IVX](?=[世期型级类]))(?![A-Za-z])", self._roman)
        self.add(
            r"""(?<![\d.])(?: \+\d{1,3}(?:[\ -]?\d){7,12} | 1[3-9]\d[\ -]?\d{4}[\ -]?\d{4} | \(?0\d{2,3}\)?[\ -]?\d{7,8}
            | \d{3,4}[\ -]\d{3,4}[\ -]\d{4} )(?!\d|[元人个年])""",
            _phone,
        )
        self.add(r"(?<![\d.])\d{16,}|(?<=邮编|编码|证码|密码|尾号)[:：是为\ ]?\d{3,}", lambda m: _digits(m[0]))
        self.add(r"(?<![\d.])\d{3,4}(?=\ ?(?:室|房间|号房))", lambda m: _digits(m[0]).replace("一", "幺"))
        self.add(r"(?<![\d.])\d++(?:\.\d++){2}(?![.\d])", self._version)
        self.add(
            rf"""(?<![A-Za-z])({any_of(_CURRENCIES)})\ ?({_NUMBER})(?:{_TO}\1?({_NUMBER}))?
            (\ ?[百千]?[万亿]+)?(?:[美欧港日]?元|英镑)?""",
            lambda m: f"{'到'.join(filter(None, m.group(2, 3)))}{(m[4] or '').strip()}{_CURRENCIES[m[1]]}",
        )
        self.add(rf"(?<=\d)\ ?({any_of(_CURRENCIES)})(?![A-Za-z])", lambda m: _CURRENCIES[m[1]])
        self.add(r"(?<![\d.])(\d{1,15})\.(\d)(\d?)\ ?(元|块|美元|欧元|英镑|港元)", self._with_cents)
        self.add(rf"({_NUMBER})%?{_TO}({_NUMBER})%", r"\1%到\2%")
        self.add(rf"({_NUMBER})‰", r"千分之\1")
        self.add(rf"(?<=[\dC])\ ?[~～]\ ?(?=-\d)|(?<=[C元日号点月年]){_TO}(?=\d)", "到")
        self.add(r"(?<=\d)(?:\ [-–—~～]\ |[–—～])(?=\d+(?![\d.]*\ ?=))", "到")
        self.add(rf"(?<=\d)\ ?({any_of(_UNITS)})(?![A-Za-z])", lambda m: _UNITS[m[1]])
        self.add(r"(?<=时速)([^\d]{0,4}[\d.]+)\ ?km/h", r"\1公里")
        self.add(r"(?<![\d-])(\d{1,3})[-~](?=\d{1,3}[月日号章节页楼层])", lambda m: f"{self._cardinal(int(m[1]))}到")
        self.add(r"(?<=[A-Z])\d{3,}(?![\d.])", lambda m: _digits(m[0]))
        # A position is 二 and never 两, except on the clock.
        self.add(r"(?<=第)\ ?(\d{1,8})(?![\d.]|[-~]\d)\ ?", lambda m: self._cardinal(int(m[1])))
        self.add(r"(?<![\d./:-])(\d{1,4})\ ?(?=[号楼层栋章]|年级|单元)", lambda m: self._cardinal(int(m[1])))
        self.add(r"(?<=月)\ ?(\d\d?)\ ?(?=日)", lambda m: self._cardinal(int(m[1])))
        self.add(r"(?<![\d.])(\d{4})\ ?(?=年\ ?(?:\d\d?\ ?|[一-十]{1,2})月)", lambda m: _digits(m[1]))
        self.add(r"(?<![\d.])(\d\d?)\ ?(?=月)", lambda m: self._cardinal(int(m[1])))
        self.add(r"(?<![\d.])2\ ?(?=点)", "两")
        self.add(_AROUND_NUMBERS, self._by_wetext)

    def _cardinal(self, value: int) -> str:
        return self._engine.format_number(value, ruleset_names=["spellout-cardinal"]).text

    def _by_wetext(self, match: Match) -> str:
        left, text, right = match[0].partition(match[0].strip())
        return left + str(self._wetext.normalize(text)) + right

    def _roman(self, match: Match) -> str | None:
        """Read a Roman numeral. After a ruler's name it is a regnal number: 亨利VIII is 亨利八世."""
        earlier, later = match.string[: match.start()].rstrip(), match.string[match.end() :].lstrip()
        if not re.fullmatch(ROMAN, match[0]) or set(match[0]) == {"X"}:
            return None
        is_ruler = re.search(
            "(?:亨利|路易|乔治|查理|查尔斯|爱德华|伊丽莎白|威廉|詹姆斯|理查|拿破仑|彼得|保罗|腓特烈)$", earlier
        )
        return self._cardinal(roman_value(match[0])) + ("世" if is_ruler and not later.startswith("世") else "")

    def _version(self, match: Match) -> str | None:
        parts = match[0].split(".")
        return None if len(parts[0]) == 4 else "点".join(map(_digits, parts))  # A year first makes it a date.

    def _with_cents(self, match: Match) -> str:
        whole, tenths, hundredths, name = int(match[1]), int(match[2]), int(match[3] or 0), match[4]
        if name not in "元块" or not (tenths or hundredths):
            return f"{whole}.{match[2]}{match[3]}".rstrip("0").rstrip(".") + name
        parts = (
            f"{whole}{name}" if whole else "",
            _DIGITS[tenths] + ("角" if name == "元" else "毛") if tenths else "零" if whole else "",
            f"{_DIGITS[hundredths]}分" if hundredths else "",
        )
        return "".join(parts)


def _digits(text: str) -> str:
    return re.sub(r"\d", lambda digit: _DIGITS[int(digit[0])], text)


def _phone(match: Match) -> str:
    groups = re.findall(r"\d+", re.sub(r"^(1\d\d)(\d{4})(\d{4})$", r"\1 \2 \3", match[0]))
    return ("加" if match[0][0] == "+" else "") + "，".join(_digits(group).replace("一", "幺") for group in groups)


def _address(match: Match) -> str:
    address = re.sub(r"(?i)^https?://|/$", "", match[0])
    return "".join(_ADDRESS_SIGNS.get(sign, sign) for sign in _digits(address).replace("www", "三W"))
