"""The built-in text: chats, prose, code and several languages. It was written by a model for this purpose."""
# ruff: noqa: RUF001  The other scripts' letters and marks are meant.

CHATS = (
    (
        "My sourdough keeps coming out flat. What am I doing wrong?",
        "The usual causes are:\n\n1. **A weak starter.** It should double within 4 to 6 hours of a feed.\n"
        "2. **Over-proofing.** If a dent in the dough doesn't spring back, it has gone too far.\n\n"
        "Try 70% hydration, and tell me how it turns out!",
    ),
    (
        "A train covers 180 km in 2.5 hours. How long does it need for 468 km?",
        "Its speed is $v = \\frac{180}{2.5} = 72$ km/h, so the time is 468 / 72 = 6.5 hours, or 6 h 30 min.",
    ),
    (
        "Write two lines of a story, then give its facts as JSON.",
        '"You came back," she whispered. The old keeper only nodded, and lit the lamp as the storm closed in.\n\n'
        '```json\n{"place": "lighthouse", "characters": 2, "finished": false}\n```',
    ),
)

PROSE = """\
The Hanseatic League was a network of merchant guilds and market towns that dominated trade in the Baltic from the \
13th to the 15th century. Led by Lübeck, it had nearly 200 members at its height, and kept offices in London, Bruges, \
Bergen and Novgorod. After defeating King Valdemar IV of Denmark, the towns signed the Treaty of Stralsund in May \
1370; their last assembly met in 1669. Historians have attributed the decline to Dutch competition, although some \
dispute this.
Enzymes (mostly proteins) speed up reactions by lowering the activation energy. In humans, most work best near 37 °C.
The band released its second album the following spring to mixed reviews, and split up before the tour had ended. \
On Tuesday, the central bank held rates at 4.25%, saying that it would wait for more evidence that prices were easing.\
"""

CODE = """\
import re
from collections import Counter

def top_words(path: str, n: int = 10) -> list[tuple[str, int]]:
    \"\"\"Return the most common words of a file.\"\"\"
    with open(path, encoding="utf-8") as f:
        return Counter(re.findall(r"\\w+", f.read().lower())).most_common(n)

// Retry once if the server is busy.
const load = async (id) => {
  const res = await fetch(`/api/items/${id}`);
  if (res.status === 503) { return retry(id); }
};

static int sum(const int *a, size_t len) {
\tint s = 0;
\tfor (size_t i = 0; i < len; ++i) s += a[i];
\treturn s;
}
SELECT name, COUNT(*) FROM orders GROUP BY name;
"""

LANGUAGES = """\
El mercado abre los sábados por la mañana, y los vecinos llegan temprano para comprar fruta y pan recién hecho.
Après plusieurs semaines de pluie, la rivière est sortie de son lit, mais personne n'a été blessé.
Wer den Antrag nicht rechtzeitig stellt, muss im nächsten Jahr mit höheren Gebühren rechnen.
Não sei se vamos chegar a tempo.
Завтра будет холодно, поэтому мы останемся дома.
这座城市的历史很长，每年都有许多人来参观。
駅の近くに新しい店ができました。
오늘 날씨가 좋네요.
أين تقع المكتبة؟
यह किताब अच्छी है।
"""
