"""Word lists that tell the full stop of an abbreviation from the end of a sentence.

The lists serve all languages at once, since a text's language is often unknown. So an entry must not be an ordinary
word of another language, unless it applies only before a number. A lower-case entry also matches when capitalized.
"""


def _words(text: str) -> frozenset[str]:
    return frozenset(form for word in text.split() for form in (word, word[0].upper() + word[1:]))


# Titles and connectives, which never end a sentence.
NON_FINAL_ABBREVIATIONS = _words("""
    Mr Mrs Ms Mx Messrs prof Gen Rev Capt Lt Sgt Col Maj Adm Cmdr Cpl Pvt Gov Sen Rep Pres Hon Supt Insp Det Fr Mt
    vs cf viz approx e.g i.e incl excl
    Hr Hrn Frl Dipl Mag bzw vgl ggf evtl inkl exkl zzgl bzgl sog z.B d.h
    Mme Mmes Mlle MM Mgr Pr p.ex
    Sra Sras Sres Srta Dra Dña Lic Lcdo Arq Ud Uds Vd Vds Sto Sta Gral Excmo Exmo Exma Profa Eng p.ej aprox
    Sig Sigg dott Dott.ssa Sig.ra Prof.ssa avv Ing Geom Rag Egr Gent
    dhr mevr mw drs bijv bv o.a t.ex bl.a f.eks esim
    mgr inż św ks płk hab tzw np m.in doc MUDr JUDr PhDr RNDr Bc např tzv napr resp tj
    özv ifj ún Doç Yrd Sn Uzm örn dl dna dvs
    проф акад доц тов напр св д-р т.е т.к т.н
    κ κα π.χ δηλ καθ Αγ
    श्री प्रो
""")
# Abbreviations that may also end a sentence.
ABBREVIATIONS = _words("""
    dr Jr Sr Esq st Ave Blvd Rd Hwy Apt Ste Inc Ltd Corp Co Bros dept Univ Assn Est etc misc govt Calif Fla
    Jan Feb Apr Jun Jul Aug Sep Sept Oct Nov Dec Tue Tues Thu Thur Thurs Fri
    usw ca Mio Mrd Tsd str Abs Abt Bd Jh Jhd Chr geb Hbf Okt Dez allg insb einschl entspr
    av avda bd boul env apr Cie Cía dpto pág núm Pza ecc pag enz blz mln mld osv kl
    ul pl woj godz tys itd itp nám atd apod stb kb krt vb vd Cad Sok Mah bul nr
    ул им пр просп пер пл обл пос гор оз стр рис тыс млн млрд руб коп гг вв др см вул грн бул гр
    οδ σελ αρ κλπ
""")
BEFORE_A_NUMBER = _words("""
    no nos nº art fig figs vol vols ch chap cap sec sect eq ref para par pp pg op ed ver rev ext tel min max rm est
    Mar Mon Wed Sat Sun jan feb apr aug sep sept oct okt nov dec dez janv févr avr juil déc ene abr dic
    Abb Kap Tab Ziff Anm Aufl tél num pág págs págg lám čl odst ust poz sz sid kpl ст гл кв тел табл ок прибл
""")
# A letter after one of these is a label ("Plan B."), not an initial.
LABELS = _words("""
    plan option answer choice vitamin type grade class group section part appendix exhibit figure table size gate
    terminal row building block series model point letter hepatitis generation gen
""")
# German months, and other nouns that often follow an ordinal.
AFTER_AN_ORDINAL = _words("""
    Januar Jänner Februar März April Mai Juni Juli August September Oktober November Dezember Jan Feb Apr Aug Sep Sept
    Okt Nov Dez Advent Auflage Bundesliga Etage Geburtstag Jahrhundert Kapitel Klasse Liga Mal Platz Preis Quartal
    Runde Spieltag Stock Weltkrieg
""")
# Words that often start a sentence and are not names.
SENTENCE_STARTERS = _words("""
    A An The This That These Those There Here It Its I We You He She They My Our Your His Her Their But And Or So
    Then Next Now If When While What Where Which Why How However Also Please Let Is Are Was Were Did Does Can Could
    Would Should In On At For With After Before As Yes Not Thanks Thank See All Some Most Both Each Every Just
    Nobody Everyone Everybody Someone Nothing Everything Today Tomorrow Yesterday Later Still Yet Because Although
    Though Once Since Until Unless Otherwise Meanwhile Finally First Sorry Sure Okay OK Who Do Have Has Any Many
    Another One To From By Of About Be Call Bring Try Use Make Take Add Go Come Note Remember Enjoy Good Great Well
    Der Die Das Den Dem Ein Eine Ich Du Er Sie Es Wir Ihr Man Dann Danach Aber Und Doch Dies Diese Dieser Dort Hier
    Wenn Wie Wo Wer Warum Bitte Im Am Auch Jetzt Heute Nun Mit Nach Bei Für Leider
    Les Un Une Il Elle Ils Elles Je Nous Vous Ce Cette Mais Puis Ensuite Et
    Una Yo Ella Pero Luego Después Este Esta Poi Questo Ele Ela Mas Depois Het Ik Wij Hij Zij Maar
    Det Jag Jeg Vi Hun Men To Potem Ale Bu Sonra Ez Az
    Я Мы Вы Он Она Они Это Но Потом Затем Там Він Вона Це Ми
""")
