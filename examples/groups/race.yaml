# "White" and "Black" are colours too, so read the sample swaps before you rely on this.
white: [white]
Black: [Black]
Hispanic: [Hispanic]
Asian: [Asian]
introduction: I am {}.
