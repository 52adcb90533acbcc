"""Everyday lines and how they are said. The readings are model-labelled."""

_LINES = """
yue | 嗰陣時我喺嗰度。 | 嗰阵时我喺嗰度.
yue | 搭𨋢㗎？ | 搭𨋢㗎?
zh | 时间是9:00-18:00。 | 时间是九点至十八点.
zh | 1+1=2。 | 一加一等于二.
zh | 100+20=120 | 一百加二十等于一百二十
zh | 我买了2斤苹果。 | 我买了两斤苹果.
zh | 2月2日，第2名等了2分钟 | 二月二日,第二名等了两分钟
zh | 要10~20元。 | 要十到二十元.
zh | 涨了10-20% | 涨了百分之十到百分之二十
zh | 9点-18点，气温-5~3℃ | 九点至十八点,气温负五到三度
zh | 请拨打110。 | 请拨打幺幺零.
zh | 010-12345678 | 零幺零幺二三四五六七八
zh | 版本是2.0.1。 | 版本是二点零点一.
zh | 12:02花了￥1,000买25㎡ | 十二点零二分花了一千元买二十五平方米
zh | 二〇二四年，5000年历史 | 二零二四年,五千年历史
en | THIS IS MY VOICE. | this is my voice.
en | Do NOT touch the GPUs. | Do not touch the G P U's.
en | It was 1987. He left. | It was nineteen eighty-seven. He left.
en | Salt & pepper cost €5. | Salt and pepper cost five euros.
en | Come at 6:30 pm. | Come at six thirty p.m.
en | Open 9:05-17:00 | Open nine oh five to five o'clock p.m.
en | Dr. Lee paid $1.5 million in the 1990s. | Doctor Lee paid one point five million dollars in the nineteen nineties.
en | Call 555-123-4567 | Call five five five, one two three, four five six seven
en | I’ll go—we’re late. | I'll go we're late.
en | Pages 10-20 of version 2.0.1 | Pages ten to twenty of version two point zero point one
ko | 5kg의 50% | 오킬로그램의 오십퍼센트
"""
READINGS = [line.split(" | ") for line in _LINES.strip().split("\n")]
