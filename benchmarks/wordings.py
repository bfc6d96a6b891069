"""Model-labelled wordings of tasks. Each task has those to train on, those to tune on, and those to report on."""

SPOTS = {
    "top left": (35, 35),
    "top right": (189, 35),
    "bottom left": (35, 189),
    "bottom right": (189, 189),
    "left": (35, 112),
    "right": (189, 112),
    "door": (112, 49),
    "left of the wall": (88, 160),
    "right of the wall": (136, 160),
}


def _corner(height, side, other, compass):
    return (
        [
            f"go to the {height} {side} corner",
            f"move to the {other} {side}",
            f"{height} {side}",
            f"head for the {compass} corner",
        ],
        [
            f"reach the {other} {side} corner",
            f"please drive to the {height}-{side} corner",
            f"get to the {side} {height} corner",
            f"go {compass}",
            f"the corner at the {height} on the {side}",
        ],
        [
            f"navigate to the {other} {side}-hand corner",
            f"walk into the {height} {side} corner of the map",
            f"I want you in the {compass} corner",
            f"park at the {other} {side}",
            f"Could you stand in the corner, {height} {side}?",
        ],
    )


def _edge(side, compass):
    return (
        [
            f"go to the middle of the {side} edge",
            f"move to the far {side}, halfway up",
            f"middle {side}",
            f"head for the {compass} side",
        ],
        [
            f"reach the centre of the {side} edge",
            f"please drive to the {side} side, in the middle",
            f"get to the {compass} edge",
            f"go halfway along the {side} border",
            f"centre {side}",
        ],
        [
            f"navigate to the midpoint of the {side} edge",
            f"walk to the middle of the {compass} side",
            f"I want you halfway down the far {side}",
            f"park at the mid {side}",
            f"Could you stand at the {side} edge, in the centre?",
        ],
    )


def _by_the_wall(side, compass):
    return (
        [
            f"go to the {side} of the dividing wall",
            f"move next to the wall in the {side} room",
            f"{side} of the wall",
            f"head for the {compass} face of the partition",
        ],
        [
            f"reach the {side} side of the dividing wall",
            f"please drive up to the partition, on its {side}",
            f"get beside the wall in the {compass} room",
            f"go just {side} of the divider",
            f"by the inner wall, {side} room",
        ],
        [
            f"navigate to the spot {side} of the partition",
            f"walk up against the dividing wall from the {side}",
            f"I want you close to the wall in the {side} room",
            f"park just {compass} of the wall",
            f"Could you stand alongside the divider, on the {side}?",
        ],
    )


ROOM = {
    "top left": _corner("top", "left", "upper", "north-west"),
    "top right": _corner("top", "right", "upper", "north-east"),
    "bottom left": _corner("bottom", "left", "lower", "south-west"),
    "bottom right": _corner("bottom", "right", "lower", "south-east"),
    "left": _edge("left", "west"),
    "right": _edge("right", "east"),
    "door": (
        ["go to the door", "move into the doorway", "the gap in the wall", "head for the opening between the rooms"],
        [
            "reach the doorway",
            "please drive to the door",
            "get to the entrance",
            "go to the passage between the rooms",
            "in the gap",
        ],
        [
            "navigate to the opening",
            "walk into the door frame",
            "I want you in the doorway",
            "park at the gate between the two rooms",
            "Could you stand in the door?",
        ],
    ),
    "left of the wall": _by_the_wall("left", "west"),
    "right of the wall": _by_the_wall("right", "east"),
}


def _quarter(depth, side, other):
    return (
        [
            f"put the cube at the {depth} {side}",
            f"move the block to the {other} {side} of the table",
            f"cube to the {depth} {side} corner",
        ],
        [
            f"place the cube in the {other} {side} corner",
            f"carry the block to the {depth} {side}",
            f"drop the red cube on the {side}, at the {other}",
        ],
        [
            f"set the block down in the {depth} {side} quarter",
            f"bring the cube to the {other} {side}",
            f"pick up the box and leave it {other} {side}",
            f"I need the cube on the {depth} {side} side",
        ],
    )


CUBE = {
    f"{depth} {side}": _quarter(depth, side, other)
    for depth, other in (("far", "back"), ("near", "front"))
    for side in ("left", "right")
}

UNRELATED = (  # to tune on, and to report on
    [
        *("make me a coffee", "what is the weather like", "fold the towel", "open the drawer", "sing a song"),
        *("go to the kitchen", "move faster", "stop", "pour the water into the glass", "turn on the light"),
        *("go to sleep", "put the cup on the shelf", "stack the plates", "who are you", "drive to the airport"),
        *("wipe the table", "hello", "go to the charging station", "pick up the banana", "do a backflip"),
        *("move the sofa", "head for the hills", "throw the ball", "asdf qwer", "go to the red flag"),
    ],
    [
        *("bake a chocolate cake", "tell me a joke", "water the plants", "how tall is Mount Everest", "call my mother"),
        *("go to the supermarket", "unload the dishwasher", "play some jazz", "what time is it", "tie my shoelaces"),
        *("put the milk in the fridge", "move to Paris", "translate this into French", "sweep the floor", "dance"),
        *("go to the bathroom", "cut the bread", "write a poem about autumn", "recharge your battery", "wave hello"),
        *(
            "screw in the light bulb",
            "the stock market fell today",
            "hand me the scissors",
            "climb the stairs",
            "12345",
        ),
        *("head to the beach", "iron the shirt", "feed the cat", "take a photo of me", "sort the laundry by colour"),
        *("go home", "paint the ceiling blue", "solve this equation", "plug in the cable", "I like trains"),
        *("peel an orange", "follow that person", "empty the bin", "press the green button", "book a flight to Rome"),
        *("move the meeting to Friday", "brush your teeth", "read me the news", "light a candle", "shuffle the cards"),
        *("go for a swim", "hang up the coat", "spin around three times", "count to ten", "deliver the parcel"),
    ],
)
