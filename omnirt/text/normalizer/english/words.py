"""The English normalizer's vocabulary. An irregular plural follows a slash."""

from omnirt.text.normalizer.rules import parse_table

MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
WEEKDAYS = parse_table("""
    Mon: Monday, Tue Tues: Tuesday, Wed: Wednesday, Thu Thur Thurs: Thursday, Fri: Friday, Sat: Saturday, Sun: Sunday
""")
# The name of the hundredth part follows a semicolon.
CURRENCIES = parse_table("""
    $: dollar;cent, US$ USD: U S dollar;cent, € EUR: euro;cent, £ GBP: pound;penny/pence, ¥ JPY: yen/yen
    C$ CA$ CAD: Canadian dollar;cent, A$ AU$ AUD: Australian dollar;cent, NZ$ NZD: New Zealand dollar;cent
    HK$ HKD: Hong Kong dollar;cent, S$ SGD: Singapore dollar;cent, R$ BRL: real/reais;centavo
    MX$ MXN: Mexican peso;centavo, ₱: peso;centavo, ₹ INR Rs Rs.: rupee;paisa/paise, CNY RMB CN¥: yuan/yuan
    ₩ KRW: won/won, ₽ RUB: ruble;kopek, CHF: Swiss franc;centime, ₺: lira/lira, ₪ ILS: shekel, ₦ NGN: naira/naira
    ₫ VND: dong/dong, ฿ THB: baht/baht, ₴ UAH: hryvnia, PLN: zloty/zloty, ZAR: rand/rand;cent, AED: dirham
    SEK: Swedish krona/Swedish kronor, NOK: Norwegian krone/Norwegian kroner, DKK: Danish krone/Danish kroner
    ₿ BTC: bitcoin/bitcoin
""")
SCALES = parse_table("""
    k K thousand: thousand, m M mn MM mil million Million: million, b B bn billion Billion: billion
    T tn trillion Trillion: trillion, lakh: lakh, crore: crore
""")
UNITS = parse_table("""
    km kms: kilometer, m: meter, cm: centimeter, mm: millimeter, µm μm: micrometer, nm: nanometer, mi: mile
    yd yds: yard, ft: foot/feet, kg kgs: kilogram, g: gram, mg: milligram, µg μg mcg: microgram, lb lbs: pound
    oz: ounce, fl_oz fl._oz: fluid ounce, L l: liter, ml mL: milliliter, cl: centiliter, dl dL: deciliter, gal: gallon
    qt: quart, tsp: teaspoon, tbsp Tbsp: tablespoon, cc: cubic centimeter, ha: hectare, mol: mole, mmol: millimole
    h hr hrs: hour, min mins: minute, s sec secs: second, ms: millisecond, µs μs: microsecond, ns: nanosecond
    wk wks: week, mo mos: month, yr yrs: year, mph MPH: mile per hour/miles per hour
    kph kmh: kilometer per hour/kilometers per hour, mpg MPG: mile per gallon/miles per gallon, kn: knot
    rpm RPM: revolution per minute/revolutions per minute, bpm BPM: beat per minute/beats per minute
    fps FPS: frame per second/frames per second, ppm: part per million/parts per million, px: pixel, pts: point
    psi: pound per square inch/pounds per square inch, Pa: pascal, hPa: hectopascal, kPa: kilopascal, MPa: megapascal
    mmHg: millimeter of mercury/millimeters of mercury, Nm: newton meter, hp: horsepower/horsepower, dB: decibel
    Hz: hertz/hertz, kHz: kilohertz/kilohertz, MHz: megahertz/megahertz, GHz: gigahertz/gigahertz, Ω: ohm, kΩ: kilohm
    W: watt, kW: kilowatt, MW: megawatt, GW: gigawatt, Wh: watt hour, kWh: kilowatt hour, MWh: megawatt hour
    GWh: gigawatt hour, TWh: terawatt hour, V: volt, mV: millivolt, kV: kilovolt, mA: milliamp, mAh: milliamp hour
    Ah: amp hour, kJ: kilojoule, cal: calorie, kcal: kilocalorie, kB KB kb: kilobyte, MB: megabyte, GB gb: gigabyte
    TB: terabyte, PB: petabyte, KiB: kibibyte, MiB: mebibyte, GiB: gibibyte, TiB: tebibyte, Mb Mbit: megabit
    Gb Gbit: gigabit, kbps Kbps: kilobit per second/kilobits per second, Mbps: megabit per second/megabits per second
    Gbps: gigabit per second/gigabits per second, MP: megapixel, °: degree, %: percent/percent, ¢: cent
    p: penny/pence
    °C ºC °_C: degree Celsius/degrees Celsius, °F ºF °_F: degree Fahrenheit/degrees Fahrenheit
    °N °_N: degree north/degrees north, °S °_S: degree south/degrees south, °E °_E: degree east/degrees east
    °W °_W: degree west/degrees west, ‰: per mille/per mille
""")
# A stop after these closes the abbreviation.
UNITS_WITH_A_STOP = "ft yd yds mi lb lbs oz gal qt tsp tbsp Tbsp hr hrs min mins sec secs mo mos yr yrs".split()  # noqa: SIM905
STREETS = parse_table("""
    St: Street, Ave Av: Avenue, Blvd: Boulevard, Rd: Road, Dr: Drive, Ln: Lane, Ct: Court, Pl: Place, Sq: Square
    Hwy: Highway, Pkwy: Parkway, Ter: Terrace, Cir: Circle, Cres: Crescent
""")
DIRECTIONS = parse_table(
    "N: North, S: South, E: East, W: West, NE: Northeast, NW: Northwest, SE: Southeast, SW: Southwest"
)
STATES = parse_table("""
    AL: Alabama, AK: Alaska, AZ: Arizona, AR: Arkansas, CA: California, CO: Colorado, CT: Connecticut, DE: Delaware
    DC: D C, FL: Florida, GA: Georgia, HI: Hawaii, ID: Idaho, IL: Illinois, IN: Indiana, IA: Iowa, KS: Kansas
    KY: Kentucky, LA: Louisiana, ME: Maine, MD: Maryland, MA: Massachusetts, MI: Michigan, MN: Minnesota
    MS: Mississippi, MO: Missouri, MT: Montana, NE: Nebraska, NV: Nevada, NH: New Hampshire, NJ: New Jersey
    NM: New Mexico, NY: New York, NC: North Carolina, ND: North Dakota, OH: Ohio, OK: Oklahoma, OR: Oregon
    PA: Pennsylvania, RI: Rhode Island, SC: South Carolina, SD: South Dakota, TN: Tennessee, TX: Texas, UT: Utah
    VT: Vermont, VA: Virginia, WA: Washington, WV: West Virginia, WI: Wisconsin, WY: Wyoming
""")
# These are also words or degrees, so they count as states only before a ZIP code or after a street.
AMBIGUOUS_STATES = frozenset("OK HI IN OR ME ID OH MD MA MS PA LA CT VA".split())  # noqa: SIM905
# Before a name.
TITLES = parse_table("""
    Mr: Mister, Mrs: Missus, Ms: Miz, Dr: Doctor, Prof: Professor, St: Saint, Mt: Mount, Ft: Fort, Gen: General
    Rev: Reverend, Capt: Captain, Lt: Lieutenant, Sgt: Sergeant, Col: Colonel, Maj: Major, Adm: Admiral, Fr: Father
    Cmdr: Commander, Cpl: Corporal, Pvt: Private, Gov: Governor, Sen: Senator, Rep: Representative, Pres: President
    Hon: Honorable, Supt: Superintendent, Insp: Inspector, Det: Detective
""")
TITLES_WITHOUT_A_STOP = frozenset("Mr Mrs Ms Dr Prof St Mt Capt Lt Sgt".split())  # noqa: SIM905
ABBREVIATIONS = parse_table("""
    e.g. E.g.: for example, i.e. I.e.: that is, etc. etc: et cetera, vs. vs Vs.: versus, approx. Approx.: approximately
    cf.: compare, Jr. Jr: Junior, Sr.: Senior, Inc.: Incorporated, Ltd. Ltd: Limited, Corp.: Corporation, Co.: Company
    Bros.: Brothers, Dept. dept.: department, Univ.: University, govt.: government, misc.: miscellaneous
    incl.: including, excl.: excluding, w/o: without, Ph.D. PhD: P H D, P.O.: P O, N/A n/a: not applicable
    and/or: and or, Blvd. Blvd: Boulevard, Hwy. Hwy: Highway
""")
BEFORE_A_NUMBER = parse_table("""
    No. Nº №: number, Nos.: numbers, Fig. fig.: figure, Vol. vol.: volume, Ch. ch. Chap.: chapter, p. pg.: page
    pp.: pages, Sec. §: section, Art.: article, Eq.: equation, Apt. Apt apt.: apartment, Ste. Ste: suite, Rm.: room
    ext. Ext. ext: extension, Tel. tel.: telephone, Op.: opus, ca. c.: circa, est. Est.: established, Rte.: route
    max. Max.: maximum
""")
# A Roman numeral after one of these is a cardinal.
NUMBERED = """
    war part chapter volume vol act scene book section article title phase stage type class level grade tier episode
    appendix annex schedule table figure division round series season bowl mark category unit psalm canto apollo
    vatican fantasy rocky saturn pentium civilization diablo auto trek wars wrestlemania godfather olympiad factor
""".split()  # noqa: SIM905
# After one of these, even a single I, V or X is a ruler's ordinal.
RULERS = """
    Albert Alexander Alfonso Benedict Boniface Carlos Catherine Charles Christian Clement Constantine Darius Edward
    Elizabeth Felipe Ferdinand Francis Frederick George Gregory Gustav Harald Henry Innocent Isabella Ivan James John
    Leo Leopold Louis Ludwig Mary Maximilian Mehmed Napoleon Nicholas Olav Otto Paul Peter Philip Pius Ramesses Richard
    Sixtus Urban Wilhelm William
""".split()  # noqa: SIM905
ADDRESS_SIGNS = parse_table("""
    .: dot, /: slash, @: at, -: dash, :: colon, ?: question mark, =: equals, &: and, #: hash, +: plus, %: percent
    ~: tilde
""") | {"_": "underscore"}
OPERATORS = parse_table("""
    +: plus, =: equals, ×: times, ÷: divided by, <: less than, >: greater than, ≤ <=: less than or equal to
    ≥ >=: greater than or equal to, ≠ !=: is not equal to, ≈: approximately, ±: plus or minus, ^: to the power of
    −: minus
""")
